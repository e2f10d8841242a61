//! Serves `/metrics` over as little HTTP as Prometheus needs.

mod text;

use std::io;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::task::{AbortHandle, JoinSet};

use crate::control::server::pause_after;
use crate::control::{Call, Refusal, ask};

const MOST_CLIENTS: usize = 32;
const LONGEST_REQUEST: u64 = 8192;
const PATIENCE: Duration = Duration::from_secs(10);

/// Serves scrapes until the receiver of `calls` is gone.
pub async fn serve(listener: std::net::TcpListener, calls: mpsc::Sender<Call>) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let listener = TcpListener::from_std(listener)?;
    let mut tasks = JoinSet::new();
    let mut by_age: Vec<AbortHandle> = Vec::new();
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            () = calls.closed() => return Ok(()),
        };
        while tasks.try_join_next().is_some() {}
        by_age.retain(|task| !task.is_finished());
        // The oldest makes room, so that idle connections cannot lock a scraper out.
        if by_age.len() == MOST_CLIENTS {
            by_age.remove(0).abort();
        }
        match accepted {
            Ok((stream, _)) => {
                let exchange = exchange(stream, calls.clone());
                by_age.push(tasks.spawn(tokio::time::timeout(PATIENCE, exchange)));
            }
            Err(error) => pause_after(&error).await,
        }
    }
}

async fn exchange(mut stream: TcpStream, calls: mpsc::Sender<Call>) -> io::Result<()> {
    let request = request_line(&mut stream).await?;
    let mut words = request.split([' ', '?']);
    let method = words.next();
    let (status, body) = match (method, words.next()) {
        (Some("GET" | "HEAD"), Some("/metrics")) => match scrape(&calls).await {
            Ok(body) => ("200 OK", body),
            Err(refusal) => ("503 Service Unavailable", format!("{refusal}\n")),
        },
        (Some("GET" | "HEAD"), Some(_)) => ("404 Not Found", "try /metrics\n".into()),
        (_, Some(_)) => ("405 Method Not Allowed", "try GET /metrics\n".into()),
        (_, None) => ("400 Bad Request", "try GET /metrics\n".into()),
    };
    let response = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         Content-Length: {}\r\nAllow: GET, HEAD\r\nConnection: close\r\n\r\n{}",
        body.len(),
        if method == Some("HEAD") { "" } else { &body },
    );
    stream.write_all(response.as_bytes()).await
}

/// Reads the request's head and gives its first line, which is empty if the head does not end.
async fn request_line(stream: &mut TcpStream) -> io::Result<String> {
    let mut lines = BufReader::new(stream.take(LONGEST_REQUEST)).split(b'\n');
    let first = lines.next_segment().await?.unwrap_or_default();
    while let Some(line) = lines.next_segment().await? {
        if line.trim_ascii().is_empty() {
            return Ok(String::from_utf8_lossy(&first).into_owned());
        }
    }
    Ok(String::new())
}

async fn scrape(calls: &mpsc::Sender<Call>) -> Result<String, Refusal> {
    Ok(text::render(&ask(calls, Call::Status).await?, &ask(calls, Call::Stats).await?))
}
