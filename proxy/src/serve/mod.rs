//! The health and metrics servers, and the probe socket.

pub mod probe_socket;
mod service_metrics;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use ::http::StatusCode;
use futures_util::future::OptionFuture;
use tracing::warn;

use self::service_metrics::Totals;
use crate::health::Probe;
use crate::http::{self, Response, respond};
use crate::view::View;

const BIND_RETRY: Duration = Duration::from_secs(5);
const TEXT: &str = "text/plain; charset=utf-8";

#[derive(Debug, thiserror::Error)]
#[error("cannot listen on {address}: {source}; free the port, or choose another")]
pub struct BindError {
    /// The reason of kube-proxy's Event for it.
    pub reason: &'static str,
    address: SocketAddr,
    source: io::Error,
}

/// Runs the health server and the metrics server. Returns only under `--bind-address-hard-fail`.
pub async fn run(view: Arc<View>) -> BindError {
    let (listening, for_health) = (view.config.listening, view.clone());
    let answer_probe = move |path: String| std::future::ready(probe(&for_health, &path));
    let health = listening
        .health
        .map(|at| keep_serving(at, "FailedToStartProxierHealthcheck", listening.hard_fail, answer_probe));
    let totals = Arc::<tokio::sync::Mutex<Totals>>::default();
    let answer_scrape = move |path| describe(view.clone(), totals.clone(), path);
    tokio::select! {
        Some(error) = OptionFuture::from(health) => error,
        error = keep_serving(listening.metrics, "FailedToStartMetricServer", listening.hard_fail, answer_scrape) => error,
    }
}

fn probe(View { health, metrics, .. }: &View, path: &str) -> Response {
    let (probe, counter) = match path {
        "/healthz" => (Probe::Healthz, &metrics.healthz),
        "/livez" => (Probe::Livez, &metrics.livez),
        "/readyz" => {
            return match health.why_not_ready() {
                None => respond(StatusCode::OK, TEXT, "ok"),
                Some(reason) => respond(StatusCode::SERVICE_UNAVAILABLE, TEXT, reason),
            };
        }
        _ => return not_found(),
    };
    let (passes, body) = health.answer(probe);
    counter.get_or_create(&[("code", if passes { "200" } else { "503" })]).inc();
    http::verdict(passes, body)
}

async fn describe(view: Arc<View>, totals: Arc<tokio::sync::Mutex<Totals>>, path: String) -> Response {
    match &*path {
        "/metrics" => {
            let mut text = view.ask(|view| view.metrics.render()).await;
            if view.config.service_metrics {
                // A task of its own, so that a scraper that hangs up starts no second reading beside this one.
                let mut totals = totals.lock_owned().await;
                text += &tokio::spawn(async move { totals.scrape(&view).await }).await.unwrap_or_default();
            }
            respond(StatusCode::OK, "text/plain; version=0.0.4; charset=utf-8", text)
        }
        "/proxyMode" => respond(StatusCode::OK, TEXT, view.config.mode.name()),
        "/configz" => respond(StatusCode::OK, "application/json", view.config.configz.to_string()),
        "/healthz" => respond(StatusCode::OK, TEXT, "ok"),
        _ => not_found(),
    }
}

fn not_found() -> Response {
    respond(StatusCode::NOT_FOUND, TEXT, "404 page not found\n")
}

async fn keep_serving<F: Future<Output = Response> + Send + 'static>(
    address: SocketAddr,
    reason: &'static str,
    hard_fail: bool,
    handle: impl Fn(String) -> F + Send + Sync + 'static,
) -> BindError {
    // As in Go, the IPv4 wildcard stands for both families.
    let both = address.ip().is_unspecified() && crate::node::supports(model::Family::V6);
    let address = if both { SocketAddr::new(std::net::Ipv6Addr::UNSPECIFIED.into(), address.port()) } else { address };
    let (handle, mut warned) = (Arc::new(handle), false);
    loop {
        match http::listen(address, both) {
            Ok(listener) => http::serve(listener, handle.clone()).await,
            Err(source) if hard_fail => return BindError { reason, address, source },
            Err(error) if !std::mem::replace(&mut warned, true) => {
                warn!(%address, %error, "cannot listen; trying again every 5 s")
            }
            Err(_) => {}
        }
        tokio::time::sleep(BIND_RETRY).await;
    }
}
