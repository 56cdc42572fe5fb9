//! Makes connections to the API server, directly or through a proxy.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use hyper::rt::{Read, ReadBufCursor, Write};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::client::legacy::connect::{Connected, Connection, HttpConnector};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use tokio::sync::Mutex;
use tower::util::BoxCloneSyncService;
use tower::{BoxError, ServiceExt, service_fn};

use super::Error;
use super::profile::basic;
use super::tls::{PeerName, Tls};
use super::url::Url;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Also covers a proxy's answer and the handshakes.
const DIAL_TIMEOUT: Duration = Duration::from_secs(25);
/// Together these notice a silent connection within 25 s, without ending any watch.
const PING_INTERVAL: Duration = Duration::from_secs(15);
const PING_TIMEOUT: Duration = Duration::from_secs(10);
/// How long one dial waits for another.
const HANDOVER: Duration = Duration::from_secs(3);
const HTTP_1: &[u8] = b"\x08http/1.1";
const HTTP_2_OR_1: &[u8] = b"\x02h2\x08http/1.1";

pub type Http = Client<BoxCloneSyncService<http::Uri, Link, BoxError>, kube::client::Body>;

/// The way to the server.
#[derive(Clone, PartialEq)]
pub struct Route {
    pub server: Url,
    pub server_name: String,
    pub proxy: Option<Url>,
}

impl Route {
    /// HTTP/2 carries every watch on one connection, and has pings.
    pub fn client(&self, tls: Tls) -> Result<Http, Error> {
        let name = PeerName::new(&self.server_name)?;
        let dialer = Arc::new(Dialer { name, route: self.clone(), tls, shared_since: Mutex::default() });
        let dial = move |_| {
            let dialer = dialer.clone();
            async move { tokio::time::timeout(DIAL_TIMEOUT, dialer.dial_or_share()).await? }
        };
        Ok(Client::builder(TokioExecutor::new())
            .timer(TokioTimer::new())
            .http2_keep_alive_interval(PING_INTERVAL)
            .http2_keep_alive_timeout(PING_TIMEOUT)
            .http2_keep_alive_while_idle(true)
            .http2_max_frame_size(256 * 1024)
            // What the server may send ahead of the decoder is held in memory.
            .http2_initial_stream_window_size(512 * 1024)
            .build(BoxCloneSyncService::new(service_fn(dial))))
    }

    /// The proxy, if it is handed each request. That is so for plain HTTP, and all else goes through a tunnel.
    pub fn forwarder(&self) -> Option<&Url> {
        self.proxy.as_ref().filter(|proxy| proxy.scheme.starts_with("http") && !self.server.is_tls())
    }
}

struct Dialer {
    route: Route,
    name: PeerName,
    tls: Tls,
    /// When the last HTTP/2 connection was made.
    shared_since: Mutex<Option<Instant>>,
}

impl Dialer {
    /// Until it has a connection, hyper dials for every request. Each handshake costs the server a signature.
    async fn dial_or_share(&self) -> Result<Link, BoxError> {
        let asked_at = Instant::now();
        // Behind a balancer, another dial may reach a server that answers.
        let Ok(mut shared_since) = tokio::time::timeout(HANDOVER, self.shared_since.lock()).await else {
            return self.dial().await;
        };
        if shared_since.is_some_and(|since| since > asked_at) {
            drop(shared_since);
            // hyper gives the request that connection meanwhile, and then no longer heeds this dial.
            tokio::time::sleep(HANDOVER).await;
            return Err("the connection ended as soon as it was made".into());
        }
        let link = self.dial().await?;
        *shared_since = link.is_http2.then(Instant::now);
        Ok(link)
    }

    async fn dial(&self) -> Result<Link, BoxError> {
        let stream = match &self.route.proxy {
            None => tcp(&self.route.server).await?,
            Some(proxy) => (self.through(proxy).await)
                .map_err(|error| format!("through the proxy {proxy}: {}", crate::with_causes(&*error)))?,
        };
        if !self.route.server.is_tls() {
            return Ok(Link { is_forwarded: self.route.forwarder().is_some(), ..stream });
        }
        let stream = self.tls.secure(stream, &self.name, HTTP_2_OR_1).await?;
        let is_http2 = stream.ssl().selected_alpn_protocol() == Some(b"h2");
        Ok(Link { is_http2, ..Link::over(stream) })
    }

    async fn through(&self, proxy: &Url) -> Result<Link, BoxError> {
        let mut stream = tcp(proxy).await?;
        if proxy.is_tls() {
            // As in client-go, the cluster's authorities vouch for the proxy too.
            stream = Link::over(self.tls.secure(stream, &PeerName::new(&proxy.host)?, HTTP_1).await?);
        }
        if self.route.forwarder().is_some() {
            return Ok(stream);
        }
        let mut stream = Some(stream);
        let opened =
            service_fn(move |_| std::future::ready(stream.take().ok_or(io::Error::from(io::ErrorKind::NotConnected))));
        let server = self.route.server.endpoint()?;
        if proxy.scheme.starts_with("socks") {
            let mut socks = SocksV5::new(proxy.endpoint()?, opened);
            if let Some((user, password)) = proxy.login.clone() {
                socks = socks.with_auth(user, password);
            }
            return Ok(socks.oneshot(server).await?);
        }
        let mut tunnel = Tunnel::new(proxy.endpoint()?, opened);
        if let Some((user, password)) = &proxy.login {
            tunnel = tunnel.with_auth(basic(user, password)?);
        }
        Ok(tunnel.oneshot(server).await?)
    }
}

async fn tcp(url: &Url) -> Result<Link, BoxError> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
    // For servers and balancers that speak only HTTP/1.1.
    tcp.set_keepalive(Some(PING_INTERVAL));
    tcp.set_keepalive_interval(Some(PING_TIMEOUT / 3));
    tcp.set_keepalive_retries(Some(3));
    Ok(Link::over(tcp.oneshot(url.endpoint()?).await?))
}

trait Stream: Read + Write + Send + Unpin {}

impl<T: Read + Write + Send + Unpin> Stream for T {}

/// A connection, with what hyper must know of it.
pub struct Link {
    stream: Box<dyn Stream>,
    is_http2: bool,
    is_forwarded: bool,
}

impl Link {
    fn over(stream: impl Stream + 'static) -> Self {
        Self { stream: Box::new(stream), is_http2: false, is_forwarded: false }
    }
}

impl Connection for Link {
    fn connected(&self) -> Connected {
        let connected = Connected::new().proxy(self.is_forwarded);
        if self.is_http2 { connected.negotiated_h2() } else { connected }
    }
}

impl Read for Link {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: ReadBufCursor<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buffer)
    }
}

impl Write for Link {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
