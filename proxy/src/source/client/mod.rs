//! The connection to the API server.

mod dial;
mod error;
pub mod kubeconfig;
mod plugin;
mod profile;
mod proxy;
mod session;
mod tls;
mod url;

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use http::{HeaderValue, Request, Response, StatusCode, header};
use hyper::body::Incoming;
use kube::client::Body;
use tokio::sync::Mutex;
use tower::BoxError;

pub use self::error::Error;
use self::profile::Origin;
use self::session::Session;
use crate::metrics::Metrics;

const USER_AGENT: &str = concat!("fairlead/", env!("CARGO_PKG_VERSION"));

/// Checks the credentials' form, and sends nothing yet.
///
/// kube's own client speaks HTTP/1.1 only, reads certificates once and takes fewer kubeconfigs than client-go.
pub async fn connect(
    kubeconfig: Option<&Path>,
    master: Option<&http::Uri>,
    metrics: Arc<Metrics>,
) -> Result<kube::Client, Error> {
    let origin = Origin { kubeconfig: kubeconfig.map(Path::to_owned), master: master.map(ToString::to_string) };
    let session = Arc::new(Mutex::new(Session::open(origin).await?));
    let service = tower::service_fn(move |request| send(session.clone(), metrics.clone(), request));
    Ok(kube::Client::new(service, "default"))
}

async fn send(
    session: Arc<Mutex<Session>>,
    metrics: Arc<Metrics>,
    mut request: Request<Body>,
) -> Result<Response<Incoming>, BoxError> {
    let mut held = session.clone().lock_owned().await;
    // In a task of its own, a slow plugin finishes even if this request is given up.
    let ticket = tokio::spawn(async move { held.ticket().await }).await??;
    *request.uri_mut() = ticket.server.join(request.uri())?;
    request.headers_mut().extend(ticket.headers);
    if !ticket.compresses {
        request.headers_mut().remove(header::ACCEPT_ENCODING);
    }
    request.headers_mut().insert(header::USER_AGENT, HeaderValue::from_static(USER_AGENT));

    let (method, host, started) = (request.method().to_string(), ticket.server.authority, Instant::now());
    let response = ticket.http.request(request).await;
    let code = response.as_ref().map_or("<error>".into(), |it| it.status().as_str().to_owned());
    let seconds = started.elapsed().as_secs_f64();
    metrics.request_duration.get_or_create(&[("host", host.clone()), ("verb", method.clone())]).observe(seconds);
    metrics.requests.get_or_create(&[("code", code), ("host", host), ("method", method)]).inc();
    if response.as_ref().is_ok_and(|it| it.status() == StatusCode::UNAUTHORIZED) {
        session.lock().await.refused(ticket.issue);
    }
    Ok(response?)
}
