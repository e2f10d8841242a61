//! What procfs and sysfs say about the machine and its processes.

use std::fs;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result};
use serde::Serialize;

/// How the host tells the lab's guest what it really runs on.
pub const HOST_CPU_VARIABLE: &str = "IBLAB_HOST_CPU";

#[derive(Default, Serialize)]
pub struct Machine {
    pub cpu: String,
    pub cores: usize,
    pub kernel: String,
    pub congestion_control: String,
    pub adapters: Vec<String>,
}

impl Machine {
    pub fn describe() -> Result<Self> {
        let cpuinfo = read("/proc/cpuinfo")?;
        let model = field(&cpuinfo, "model name").unwrap_or(std::env::consts::ARCH);
        let cpu = match std::env::var(HOST_CPU_VARIABLE) {
            Ok(host) => format!("QEMU emulation on {host}"),
            Err(_) => model.to_owned(),
        };
        let adapters = fs::read_dir("/sys/class/infiniband").into_iter().flatten().flatten();
        Ok(Self {
            cpu,
            cores: std::thread::available_parallelism()?.get(),
            kernel: read("/proc/sys/kernel/osrelease")?,
            congestion_control: read("/proc/sys/net/ipv4/tcp_congestion_control")?,
            adapters: adapters.map(|entry| describe_adapter(&entry.path())).collect(),
        })
    }
}

fn describe_adapter(directory: &Path) -> String {
    let name = directory.file_name().unwrap_or_default().display().to_string();
    let facts = ["hca_type", "fw_ver", "ports/1/rate"].map(|file| read(directory.join(file)));
    [name].into_iter().chain(facts.into_iter().flatten()).collect::<Vec<_>>().join(", ")
}

/// Times the work of all cores together, the kernel's included.
pub struct CpuClock {
    start: Instant,
    idle: f64,
}

impl CpuClock {
    pub fn start() -> Result<Self> {
        Ok(Self { idle: idle_time(&read("/proc/stat")?)?.0, start: Instant::now() })
    }

    /// The kernel samples busy time but measures idle time, so this subtracts the latter.
    pub fn busy_seconds(&self) -> Result<f64> {
        let (idle, cores) = idle_time(&read("/proc/stat")?)?;
        Ok(self.start.elapsed().as_secs_f64() * cores as f64 - (idle - self.idle))
    }
}

/// The seconds that all cores have been idle or waiting for I/O, and how many there are.
fn idle_time(stat: &str) -> Result<(f64, usize)> {
    let mut lines = stat.lines().filter(|line| line.starts_with("cpu"));
    let total = lines.next().context("no CPU times in /proc/stat")?;
    let ticks = total.split_whitespace().skip(4).take(2).map(str::parse::<f64>);
    let seconds = ticks.sum::<Result<f64, _>>()? / rustix::param::clock_ticks_per_second() as f64;
    Ok((seconds, lines.count()))
}

/// How often any core has switched between tasks since boot.
pub fn context_switches() -> Result<f64> {
    let stat = read("/proc/stat")?;
    let count = stat.lines().find_map(|line| line.strip_prefix("ctxt "));
    Ok(count.context("no context switches in /proc/stat")?.parse()?)
}

/// The time that the threads of a process have run, to the nanosecond.
pub fn process_cpu_seconds(pid: u32) -> Result<f64> {
    let mut nanoseconds = 0.0;
    for task in fs::read_dir(format!("/proc/{pid}/task"))? {
        let schedstat = read(task?.path().join("schedstat"))?;
        nanoseconds += schedstat.split(' ').next().unwrap_or_default().parse::<f64>()?;
    }
    Ok(nanoseconds / 1e9)
}

pub fn resident_mebibytes(pid: u32) -> Result<f64> {
    let status = read(format!("/proc/{pid}/status"))?;
    let kibibytes = field(&status, "VmRSS").context("the process has ended")?;
    Ok(kibibytes.trim_end_matches(" kB").parse::<f64>()? / 1024.0)
}

fn read(path: impl AsRef<Path>) -> Result<String> {
    let path = path.as_ref();
    let text = fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()));
    Ok(text?.trim().to_owned())
}

fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    let mut fields = text.lines().filter_map(|line| line.split_once(':'));
    fields.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim())
}

#[cfg(test)]
mod tests {
    #[test]
    fn idle_time_is_idle_plus_iowait() {
        let stat = "cpu  1 2 3 400 50 6 7 0 0 0\ncpu0 1 1\ncpu1 1 1\nintr 5\nctxt 9";
        assert_eq!(super::idle_time(stat).unwrap(), (4.5, 2));
    }
}
