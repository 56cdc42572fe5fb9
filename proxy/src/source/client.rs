//! The connection to the API server.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::ConfigExt;
use kube::config::{KubeConfigOptions, Kubeconfig};
use tower::{BoxError, ServiceBuilder};

use crate::metrics::Metrics;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Together these notice a silent connection within 25 s, without ending any watch.
const PING_INTERVAL: Duration = Duration::from_secs(15);
const PING_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot use the kubeconfig: {0}")]
    Kubeconfig(#[from] kube::config::KubeconfigError),
    #[error("no service account to use ({0}); outside a pod, pass --kubeconfig or --manifests")]
    InCluster(#[from] kube::config::InClusterError),
    #[error("cannot use the API server's credentials: {0}")]
    Credentials(#[from] Box<kube::Error>),
    #[error("cannot use the kubeconfig: tls-server-name {0:?} is not a host name")]
    ServerName(String),
    #[error("cannot use the kubeconfig: proxy-url is not supported; give an address that this node reaches directly")]
    Proxy,
}

/// kube's own client speaks HTTP/1.1 only. HTTP/2 carries every watch on one connection, and has pings.
pub async fn connect(
    kubeconfig: Option<&Path>,
    master: Option<&http::Uri>,
    metrics: Arc<Metrics>,
) -> Result<kube::Client, Error> {
    let mut config = match (kubeconfig, master) {
        (Some(path), _) => {
            let file = Kubeconfig::read_from(path)?;
            if file.clusters.iter().filter_map(|named| named.cluster.as_ref()).any(|it| it.proxy_url.is_some()) {
                return Err(Error::Proxy);
            }
            kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?
        }
        (None, Some(url)) => kube::Config::new(url.clone()),
        (None, None) => kube::Config::incluster()?,
    };
    if let Some(url) = master {
        config.cluster_url = url.clone();
    }

    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
    // For servers and balancers that speak only HTTP/1.1.
    tcp.set_keepalive(Some(PING_INTERVAL));
    tcp.set_keepalive_interval(Some(PING_TIMEOUT / 3));
    tcp.set_keepalive_retries(Some(3));
    let mut tls =
        HttpsConnectorBuilder::new().with_tls_config(config.rustls_client_config().map_err(Box::new)?).https_or_http();
    if let Some(name) = &config.tls_server_name {
        let name = name.clone().try_into().map_err(|_| Error::ServerName(name.clone()))?;
        tls = tls.with_server_name_resolver(FixedServerNameResolver::new(name));
    }
    let http = hyper_util::client::legacy::Client::builder(TokioExecutor::new())
        .timer(TokioTimer::new())
        .http2_keep_alive_interval(PING_INTERVAL)
        .http2_keep_alive_timeout(PING_TIMEOUT)
        .http2_keep_alive_while_idle(true)
        .http2_max_frame_size(256 * 1024)
        // What the server may send ahead of the decoder is held in memory.
        .http2_initial_stream_window_size(512 * 1024)
        .build(tls.enable_http1().enable_http2().wrap_connector(tcp));
    let measured = tower::service_fn(move |request: http::Request<kube::client::Body>| {
        let (method, host) =
            (request.method().to_string(), request.uri().authority().map(ToString::to_string).unwrap_or_default());
        let (response, started, metrics) = (http.request(request), Instant::now(), metrics.clone());
        async move {
            let response = response.await;
            let code = response.as_ref().map_or("<error>".into(), |it| it.status().as_str().to_owned());
            let seconds = started.elapsed().as_secs_f64();
            metrics
                .request_duration
                .get_or_create(&[("host", host.clone()), ("verb", method.clone())])
                .observe(seconds);
            metrics.requests.get_or_create(&[("code", code), ("host", host), ("method", method)]).inc();
            response
        }
    });
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer().map_err(Box::new)?)
        .layer(config.extra_headers_layer().map_err(Box::new)?)
        .map_request(|mut request: http::Request<kube::client::Body>| {
            let agent = http::HeaderValue::from_static(concat!("fairlead/", env!("CARGO_PKG_VERSION")));
            request.headers_mut().insert(http::header::USER_AGENT, agent);
            request
        })
        .map_err(BoxError::from)
        .service(measured);
    Ok(kube::Client::new(service, config.default_namespace))
}
