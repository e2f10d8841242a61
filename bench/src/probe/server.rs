//! Keeps a real server for one test, with its files in a temporary folder of the server's host.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::time::Duration;
use std::{env, fs};

use anyhow::Result;
use clap::Subcommand;

use crate::process::{GRACE_TIME, Process, catch_signals, sleep, words};

#[derive(Subcommand)]
pub enum Server {
    Redis { password: String },
    Nginx,
    Qperf,
}

impl Server {
    /// Serves until a signal comes, or until well after a test of length `time` must have ended.
    pub fn run(&self, local: Ipv4Addr, time: Duration) -> Result<()> {
        catch_signals()?;
        let folder = tempfile::tempdir()?;
        // With a new port, no connection meets one of the last round's in TIME_WAIT.
        let address = TcpListener::bind((local, 0))?.local_addr()?;
        let ip = address.ip();
        let port = address.port();
        let command = match self {
            Self::Redis { password } => {
                format!("redis-server --bind {ip} --port {port} --requirepass {password} --save")
            }
            Self::Nginx => {
                fs::write(folder.path().join("nginx.conf"), nginx_configuration(address))?;
                "nginx -p . -c nginx.conf -e stderr".into()
            }
            // qperf cannot bind to one address.
            Self::Qperf => format!("qperf --listen_port {port}"),
        };
        // Over ssh, an ordinary user's path lacks nginx.
        let path = env::var("PATH")? + ":/usr/sbin";
        let mut server = Process::spawn_with(&words(&command), |command| {
            command.current_dir(&folder).env("PATH", path);
        })?;
        server.wait_until(|_| is_listening(port).then_some(()))?;
        println!("ready {address}");
        sleep(2 * (time + GRACE_TIME))
    }
}

/// A connection would need the loopback interface, which a new namespace has down.
fn is_listening(port: u16) -> bool {
    let sockets = Process::spawn(&words(&format!("ss -Hltn sport = :{port}")));
    sockets.and_then(|ss| ss.output(Duration::ZERO)).is_ok_and(|lines| !lines.is_empty())
}

fn nginx_configuration(address: SocketAddr) -> String {
    format!(
        "daemon off;
        master_process off;
        pid nginx.pid;
        error_log stderr;
        events {{}}
        http {{
            access_log off;
            client_body_temp_path body;
            fastcgi_temp_path fastcgi;
            proxy_temp_path proxy;
            scgi_temp_path scgi;
            uwsgi_temp_path uwsgi;
            server {{ listen {address}; return 200 hello; }}
        }}"
    )
}
