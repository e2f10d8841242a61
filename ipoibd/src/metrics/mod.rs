//! Serves `/metrics` for Prometheus.

mod help;
mod page;

use std::convert::Infallible;
use std::io;
use std::time::Duration;

use http_body_util::Full;
use hyper::body::{Bytes, Incoming};
use hyper::header::{ALLOW, CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::task::{AbortHandle, JoinSet};

use crate::control::server::pause_after;
use crate::control::{Call, ask};

const MOST_CLIENTS: usize = 32;
const LONGEST_REQUEST: usize = 8192;
const CLIENT_TIMEOUT: Duration = Duration::from_secs(10);
const TEXT_FORMAT: &str = "text/plain; version=0.0.4; charset=utf-8";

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
        // The oldest client is closed, so that idle connections cannot lock a scraper out.
        if by_age.len() == MOST_CLIENTS {
            by_age.remove(0).abort();
        }
        match accepted {
            Ok((stream, _)) => {
                let exchange = exchange(stream, calls.clone());
                by_age.push(tasks.spawn(tokio::time::timeout(CLIENT_TIMEOUT, exchange)));
            }
            Err(error) => pause_after(&error).await,
        }
    }
}

async fn exchange(stream: TcpStream, calls: mpsc::Sender<Call>) -> hyper::Result<()> {
    http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .title_case_headers(true)
        .max_buf_size(LONGEST_REQUEST)
        .serve_connection(TokioIo::new(stream), service_fn(|request| respond(request, &calls)))
        .await
}

async fn respond(
    request: Request<Incoming>,
    calls: &mpsc::Sender<Call>,
) -> Result<Response<Full<Bytes>>, Infallible> {
    let (status, body) = match (request.method(), request.uri().path()) {
        (&Method::GET | &Method::HEAD, "/metrics") => match scrape(calls).await {
            Ok(body) => (StatusCode::OK, body),
            Err(error) => (StatusCode::SERVICE_UNAVAILABLE, format!("{error}\n")),
        },
        (&Method::GET | &Method::HEAD, _) => (StatusCode::NOT_FOUND, "try /metrics\n".into()),
        _ => (StatusCode::METHOD_NOT_ALLOWED, "try GET /metrics\n".into()),
    };
    let mut response = Response::new(Full::from(body));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(TEXT_FORMAT));
    response.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
    Ok(response)
}

async fn scrape(calls: &mpsc::Sender<Call>) -> anyhow::Result<String> {
    Ok(page::render(&ask(calls, Call::Status).await?, &ask(calls, Call::Stats).await?)?)
}
