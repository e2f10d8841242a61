//! Requests and replies between real clients and servers.
//!
//! Each test warms up first, because the lab translates a program's code as it first runs.

use std::net::SocketAddr;

use anyhow::{Context, Result, bail, ensure};

use super::{Samples, Trial, sample};
use crate::process::{Process, words};
use crate::system::context_switches;

/// redis-benchmark's clock counts milliseconds, so a shorter run says little about the rate.
const REDIS_WARM_UP_SECONDS: f64 = 0.1;
const REDIS_FEWEST_REQUESTS: f64 = 1000.0;

/// Returns the server, which ends when it is dropped, and its address.
fn serve(trial: &Trial, server: &str) -> Result<(Process, SocketAddr)> {
    let receiver = &trial.link.receiver;
    let command = format!("serve {} {} {server}", receiver.ipv4, trial.seconds);
    let mut probe = receiver.host.spawn_probe(&command)?;
    let address = probe.line("ready")?.parse()?;
    Ok((probe, address))
}

fn client(trial: &Trial, command: &str) -> Result<String> {
    trial.link.sender.host.spawn(command)?.output(trial.time())
}

pub(super) fn redis(trial: &Trial) -> Result<Samples> {
    // On a real fabric, others can reach the server.
    let password = format!("{:032x}", fastrand::u128(..));
    let (_server, address) = serve(trial, &format!("redis {password}"))?;
    let ip = address.ip();
    let port = address.port();
    let command = format!("redis-benchmark -h {ip} -p {port} -a {password} -c 50 -t get --csv");
    let run = |requests: f64| redis_rate(&client(trial, &format!("{command} -n {requests}"))?);

    let mut requests = REDIS_FEWEST_REQUESTS;
    let mut rate = run(REDIS_FEWEST_REQUESTS)?;
    while requests / rate < REDIS_WARM_UP_SECONDS {
        requests *= 4.0;
        rate = run(requests)?;
    }
    let requests = (rate * f64::from(trial.seconds)).round().max(REDIS_FEWEST_REQUESTS);
    let before = context_switches()?;
    let rate = run(requests)?;
    Ok(vec![
        sample("redis", "krequest/s", rate / 1e3),
        sample("redis-switches", "per request", (context_switches()? - before) / requests),
    ])
}

/// Returns the requests in each second.
pub(super) fn http(trial: &Trial) -> Result<f64> {
    // Connections in TIME_WAIT would use up the client's ports within a few seconds.
    trial.link.sender.host.tune("net.ipv4.tcp_max_tw_buckets=4096")?;
    let (_server, address) = serve(trial, "nginx")?;
    let run = |seconds: u32| {
        let mut command = words(&format!("wrk -c16 -d{seconds} http://{address}/ -H"));
        command.push("Connection: close".into());
        wrk_rate(&trial.link.sender.host.spawn_words(&command)?.output(trial.time())?)
    };
    run(1)?;
    run(trial.seconds)
}

/// Returns how often in each second a message of `size` goes there and back.
pub(super) fn exchanges(trial: &Trial, size: &str) -> Result<f64> {
    let (_server, address) = serve(trial, "qperf")?;
    let ip = address.ip();
    let port = address.port();
    let seconds = trial.seconds;
    let runs = format!("-t 1 tcp_lat -t {seconds} tcp_lat");
    qperf_rate(&client(trial, &format!("qperf {ip} -lp {port} -uu -m {size} {runs}"))?)
}

fn redis_rate(csv: &str) -> Result<f64> {
    let rate = csv.lines().find_map(|line| line.strip_prefix(r#""GET",""#)?.split('"').next());
    Ok(rate.with_context(|| format!("redis-benchmark printed {csv:?}"))?.parse()?)
}

/// wrk succeeds whatever happens, and mentions errors only if there were any.
fn wrk_rate(output: &str) -> Result<f64> {
    let after = |label| output.lines().find_map(|line| line.trim().strip_prefix(label));
    for label in ["Socket errors:", "Non-2xx or 3xx responses:"] {
        if let Some(counts) = after(label) {
            bail!("wrk: {label}{counts}");
        }
    }
    let rate = after("Requests/sec:").with_context(|| format!("wrk printed {output:?}"))?;
    let rate = rate.trim().parse()?;
    ensure!(rate > 0.0, "wrk got no reply");
    Ok(rate)
}

/// Reads the last run. qperf's latency is half an exchange.
fn qperf_rate(output: &str) -> Result<f64> {
    match words(output.lines().last().unwrap_or_default()).as_slice() {
        [name, _, latency, unit] if name == "latency" && unit == "ns" => {
            let nanoseconds: f64 = latency.parse()?;
            ensure!(nanoseconds > 0.0, "qperf finished no exchange");
            Ok(1e9 / (2.0 * nanoseconds))
        }
        _ => bail!("qperf printed {output:?}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const REDIS: &str = r#""test","rps","avg_latency_ms","min_latency_ms","p50_latency_ms","p95_latency_ms","p99_latency_ms","max_latency_ms"
"GET","121951.22","0.269","0.008","0.271","0.383","0.495","0.727"
"#;

    const WRK: &str = "\
Running 1s test @ http://127.0.0.1:7000/
  2 threads and 16 connections
  Thread Stats   Avg      Stdev     Max   +/- Stdev
    Latency   310.05us  274.79us   4.94ms   89.68%
    Req/Sec    21.61k     4.78k   36.17k    80.95%
  45112 requests in 1.10s, 6.32MB read
Requests/sec:  41019.15
Transfer/sec:      5.75MB
";

    const WRK_REFUSED: &str = "\
Running 1s test @ http://127.0.0.1:7000/x
  2 threads and 16 connections
  Thread Stats   Avg      Stdev     Max   +/- Stdev
    Latency   339.76us  726.46us   5.27ms   89.87%
    Req/Sec    72.64k    20.54k  101.58k    50.00%
  158744 requests in 1.10s, 46.63MB read
  Non-2xx or 3xx responses: 158744
Requests/sec: 144301.71
Transfer/sec:     42.39MB
";

    const WRK_CUT_OFF: &str = "\
Running 1s test @ http://127.0.0.1:7000/
  1 threads and 2 connections
  Thread Stats   Avg      Stdev     Max   +/- Stdev
    Latency     0.00us    0.00us   0.00us    -nan%
    Req/Sec     0.00      0.00     0.00      -nan%
  0 requests in 1.10s, 0.00B read
  Socket errors: connect 0, read 23460, write 0, timeout 0
Requests/sec:      0.00
Transfer/sec:       0.00B
";

    const QPERF: &str = "\
tcp_lat:
    latency  =  6858 ns
tcp_lat:
    latency  =  6815 ns
";

    #[test]
    fn redis_gives_its_rate() {
        assert_eq!(redis_rate(REDIS).unwrap(), 121_951.22);
        assert!(redis_rate(REDIS.lines().next().unwrap()).is_err());
    }

    #[test]
    fn wrk_gives_its_rate_unless_it_met_errors() {
        assert_eq!(wrk_rate(WRK).unwrap(), 41_019.15);
        assert!(wrk_rate(WRK_REFUSED).unwrap_err().to_string().contains("Non-2xx"));
        assert!(wrk_rate(WRK_CUT_OFF).unwrap_err().to_string().contains("read 23460"));
    }

    #[test]
    fn an_exchange_takes_twice_the_latency_of_the_last_run() {
        assert_eq!(qperf_rate(QPERF).unwrap().round(), 73_368.0);
        assert!(qperf_rate("tcp_lat:\n").is_err());
    }
}
