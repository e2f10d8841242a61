//! The metrics endpoint.

use std::io::{Read, Write};
use std::net::TcpStream;

use ipoibd::control::Call;
use ipoibd::report::{Bucket, DaemonStats, Histogram, InterfaceStats, PortStats, Stats};

use crate::mock::*;

pub fn stats(name: &str) -> Stats {
    let one = |name: &str, count| [(name.into(), count)].into();
    let interface = |name: &str| InterfaceStats {
        name: name.into(),
        counters: one("rx_bytes", 1500),
        drops: one("tx_no_path", 2),
        gauges: one("peers", 3),
    };
    let buckets = [(0.001, 4), (1.0, 6)].map(|(le_seconds, count)| Bucket { le_seconds, count });
    let port = PortStats {
        out_of_buffer: None,
        device: "mlx5_0".into(),
        port: 1,
        sa: one("requests", 8),
        joins: one("joined", 5),
        paths: one("found", 1),
        events: one("port_active", 1),
        sa_latency: Histogram { buckets: buckets.into(), count: 7, sum_seconds: 2.5 },
        gauges: [("lid", 12), ("rate_mbps", 100_000), ("groups", 4), ("sm_reachable", 1)]
            .map(|(name, level)| (name.into(), level))
            .into(),
    };
    let daemon = DaemonStats { start_time_seconds: 1.7e9, reload_failed: true, log_lines_lost: 9 };
    Stats { interfaces: vec![interface(name), interface("other")], ports: vec![port], daemon }
}

fn request(mock: &Mock, head: &str) -> TcpStream {
    let mut stream = TcpStream::connect(mock.metrics).unwrap();
    stream.set_read_timeout(Some(DEADLINE)).unwrap();
    stream.write_all(head.as_bytes()).unwrap();
    stream
}

fn response(mut stream: TcpStream) -> String {
    let mut text = String::new();
    stream.read_to_string(&mut text).unwrap();
    text
}

#[test]
fn a_scrape_gets_through_idle_connections() {
    let mut mock = Mock::start();
    let _idle: Vec<_> = (0..100).map(|_| request(&mock, "GET /met")).collect();
    let scrape = request(&mock, "GET /metrics?x=1 HTTP/1.1\r\nHost: here\r\n\r\n");
    mock.answer_status(vec![interface_up("a\"b\\"), interface_down("other", "no SM")]);
    let Call::Stats(reply) = mock.next_call() else { panic!("not a stats call") };
    reply.send(stats("a\"b\\")).unwrap();

    let response = response(scrape);
    let (head, body) = response.split_once("\r\n\r\n").unwrap();
    assert_has(head, "HTTP/1.1 200 OK\r\nContent-Type: text/plain; version=0.0.4");
    assert_has(head, &format!("Content-Length: {}\r\n", body.len()));
    let (help, samples): (Vec<_>, Vec<_>) =
        body.lines().partition(|line| line.starts_with("# HELP "));
    let expected = include_str!("metrics.txt").replace("VERSION", env!("CARGO_PKG_VERSION"));
    assert_eq!(samples, expected.lines().collect::<Vec<_>>());
    assert_eq!(help.len(), expected.matches("# TYPE ").count());
}

#[test]
fn other_requests_are_refused() {
    let mock = Mock::start();
    for (line, status) in [("GET / HTTP/1.1", 404), ("POST /metrics HTTP/1.1", 405), ("hello", 400)]
    {
        let response = response(request(&mock, &format!("{line}\r\n\r\n")));
        assert_has(&response, &format!("HTTP/1.1 {status} "));
    }
    let endless = format!("GET /metrics HTTP/1.1\r\nX: {}", "x".repeat(8192));
    assert_has(&response(request(&mock, &endless[..8192])), "HTTP/1.1 431 ");
}

#[test]
fn the_alerts_and_the_dashboard_take_no_filtered_packet_for_a_loss() {
    let filters = datapath::Counter::filters().collect::<Vec<_>>().join("|");
    let alerts = include_str!("../../../packaging/monitoring/alerts.yml");
    assert_has(alerts, &format!(r#"reason!~"{filters}|tx_no_link|.x_unsupported""#));
    let dashboard = include_str!("../../../packaging/monitoring/dashboard.json");
    assert_has(dashboard, &format!(r#"reason!~\"{filters}\""#));
}
