//! A small HTTP server for answers that depend on the path alone.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use http::{HeaderValue, StatusCode, header};
use http_body_util::Full;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use model::Protocol;
use tokio::net::TcpListener;
use tokio::task::JoinSet;

/// Past this many connections on one port the oldest is closed, so idle clients cannot lock out a probe.
const MAX_CONNECTIONS: usize = 128;
const MAX_REQUEST_HEAD_LEN: usize = 32 * 1024;
const REQUEST_HEAD_TIMEOUT: Duration = Duration::from_secs(90);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

pub type Response = http::Response<Full<Bytes>>;

pub fn respond(status: StatusCode, media_type: &'static str, body: impl Into<Bytes>) -> Response {
    let mut response = Response::new(Full::new(body.into()));
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(media_type));
    response.headers_mut().insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

/// A health probe's answer.
pub fn verdict(passes: bool, json: String) -> Response {
    respond(if passes { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }, "application/json", json)
}

pub fn listen(address: SocketAddr, both_families: bool) -> io::Result<TcpListener> {
    let socket = crate::node::socket_for(address, Protocol::Tcp)?;
    if address.is_ipv6() {
        socket.set_only_v6(!both_families)?;
        // A new address cannot otherwise be bound until duplicate address detection ends.
        socket.set_freebind_v6(true)?;
    }
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())?;
    socket.listen(1024)?;
    TcpListener::from_std(socket.into())
}

/// Dropping the future closes the listener and its connections.
pub async fn serve<F>(listener: TcpListener, handle: Arc<impl Fn(String) -> F + Send + Sync + 'static>)
where
    F: Future<Output = Response> + Send + 'static,
{
    let mut connections = JoinSet::new();
    let mut oldest_first = VecDeque::<tokio::task::AbortHandle>::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_RETRY).await;
            continue;
        };
        while connections.try_join_next().is_some() {}
        oldest_first.retain(|connection| !connection.is_finished());
        if oldest_first.len() >= MAX_CONNECTIONS {
            oldest_first.pop_front().inspect(|oldest| oldest.abort());
        }
        let handle = handle.clone();
        let service = hyper::service::service_fn(move |request: http::Request<_>| {
            handle(request.uri().path().to_owned()).map(Ok::<_, Infallible>)
        });
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(REQUEST_HEAD_TIMEOUT)
            .max_buf_size(MAX_REQUEST_HEAD_LEN)
            .title_case_headers(true)
            .half_close(true)
            .serve_connection(TokioIo::new(stream), service);
        oldest_first.push_back(connections.spawn(connection));
    }
}
