//! Lists each kind once, then follows it.

use std::marker::PhantomData;
use std::sync::Arc;
use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBuilder};
use kube::core::params::{ListParams, VersionMatch, WatchParams};
use model::{Kind, Name, Object, Update};
use tracing::{debug, info, warn};

use super::reduce::label_selector;
use super::rewind::{self, LastChange, Present};
use super::widening::Widening;
use super::wire::{Error, Reader};
use super::{Freshness, Readable, api};
use crate::config::Encoding;
use crate::inbox::{OBJECTS_PER_MESSAGE, Sink};

/// How long the server may take to begin an answer, or to go on with a list.
const PATIENCE: Duration = Duration::from_secs(30);
/// A list that trickles for longer than this is begun again.
const LIST_LIMIT: Duration = Duration::from_secs(300);
const MAX_RETRY_AFTER: Duration = Duration::from_secs(60);
/// Its jitter can double it.
const MAX_BACK_OFF: Duration = Duration::from_secs(8);
/// Jittered, so that nodes do not renew their watches together.
const WATCH_SECONDS: std::ops::Range<u32> = 180..290;
/// A watch that has lasted this long shows that the server is well.
const STABLE_WATCH: Duration = Duration::from_secs(5);
/// A server that was out of reach for longer may have had its etcd restored, in ways that one object does not show.
const LONG_OUTAGE: Duration = Duration::from_secs(5);
/// All agents lose a server together, so their lists are spread over this much for each object, and at most the second.
const LIST_SPREAD: [Duration; 2] = [Duration::from_millis(10), Duration::from_secs(30)];
const WIDENING_SPREAD: Duration = Duration::from_secs(3);

/// What every kind's task needs.
#[derive(Clone)]
pub struct Watches {
    pub client: kube::Client,
    pub encoding: Encoding,
    pub node: String,
    /// Whether the other Nodes are followed from the start, and not only once the model wants them.
    pub all_nodes: bool,
    pub sink: Sink,
    pub freshness: Arc<Freshness>,
}

impl Watches {
    /// Starts one task for each kind.
    pub fn spawn(&self) {
        self.start::<api::Service>();
        self.start::<api::EndpointSlice>();
        self.start::<api::Node>();
        self.start::<api::ServiceCidr>();
    }

    fn start<T: Readable + 'static>(&self) {
        self.freshness.lost(T::KIND);
        // Version 0 lets the server answer from its cache, which spares etcd when every node starts at once.
        tokio::spawn(
            Watcher::<T> {
                with: self.clone(),
                version: "0".into(),
                next: Next::List,
                last_change: None,
                watching_since: None,
                lost_at: None,
                listed_objects: 0,
                precaution: None,
                widening: if T::KIND == Kind::Node && !self.all_nodes {
                    Widening::Narrow(Instant::now(), false)
                } else {
                    Widening::Wide
                },
                kind: PhantomData,
            }
            .run(),
        );
    }
}

struct Watcher<T> {
    with: Watches,
    /// The newest resource version seen. A relist is never older, so a lagging server cannot turn time back.
    version: String,
    next: Next,
    last_change: Option<LastChange>,
    watching_since: Option<Instant>,
    /// When the watch first broke, until another has lasted.
    lost_at: Option<Instant>,
    listed_objects: u32,
    /// When to list although the watch goes on, as the server's history may not be the one that was seen.
    precaution: Option<Instant>,
    widening: Widening,
    kind: PhantomData<T>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Next {
    List,
    Watch,
    /// The watch broke at this time, and the server may not be what it was.
    Check(Instant),
}

impl<T: Readable> Watcher<T> {
    async fn run(mut self) {
        let kind = T::KIND.name();
        let back_off = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(200))
            .with_max_delay(MAX_BACK_OFF)
            .with_jitter()
            .without_max_times();
        let mut delays = back_off.build();
        let mut last_complaint = None;
        loop {
            let started = Instant::now();
            if self.next == Next::Watch && self.seconds_until_precaution() == Some(0) {
                self.next = Next::List;
            }
            let result = match self.next {
                Next::Watch => self.watch_until_widened().await,
                Next::Check(broke_at) => self.check(broke_at).await,
                Next::List => {
                    tokio::time::timeout(LIST_LIMIT, self.list()).await.unwrap_or(Err(Error::Malformed("never ends")))
                }
            };
            if self.watching_since.take().is_some_and(|since| since.elapsed() >= STABLE_WATCH) {
                (delays, self.lost_at) = (back_off.build(), None);
            }
            let was_watching = self.next == Next::Watch;
            if was_watching && !matches!(result, Ok(true)) {
                self.next = Next::Check(Instant::now());
                self.lost_at.get_or_insert_with(Instant::now);
                self.with.freshness.lost(T::KIND);
            }
            let mut asked_for = Duration::ZERO;
            match result {
                Ok(proceed_at_once) => {
                    if last_complaint.take().is_some() {
                        info!(kind, "the API server answers again");
                    }
                    if proceed_at_once || started.elapsed() >= STABLE_WATCH {
                        continue;
                    }
                }
                Err(error) => {
                    self.with.freshness.lost(T::KIND);
                    if let Error::Overloaded(pause) = error {
                        asked_for = pause.min(MAX_RETRY_AFTER);
                        // A server that sheds load is there, and a list would only add to that load.
                        if let Next::Check(broke_at) = &mut self.next {
                            *broke_at = Instant::now() + asked_for + MAX_BACK_OFF * 2;
                        }
                    }
                    // A server that has restarted says this to every agent, and the state is stale until the list.
                    let outage = self.lost_at.map_or(Duration::ZERO, |at| at.elapsed());
                    if matches!(error, Error::Status(api::Status { code: 410, .. })) && was_watching {
                        self.with.freshness.lost_since(T::KIND, Instant::now() - outage);
                        asked_for = self.list_spread().min(2 * outage).mul_f64(fastrand::f64());
                        // That spread takes the place of a long back-off.
                        if self.precaution.take().is_some() {
                            delays = back_off.build();
                        }
                    }
                    let complaint = error.to_string();
                    if !self.recover(&error).await && last_complaint.as_ref() != Some(&complaint) {
                        warn!(
                            kind,
                            error = complaint,
                            "cannot follow the API server; the last known state keeps serving"
                        );
                        last_complaint = Some(complaint);
                    }
                }
            }
            tokio::time::sleep(asked_for + delays.next().unwrap_or(PATIENCE)).await;
        }
    }

    /// Decides where to go on from, and returns whether the error is a normal part of watching.
    async fn recover(&mut self, error: &Error) -> bool {
        if self.widening.failed(matches!(error, Error::Status(api::Status { code: 403, .. })), Instant::now()) {
            self.with.sink.send(vec![Update::AllNodesListed(false)]).await;
        }
        match error {
            Error::Status(api::Status { code: 410, .. }) => self.next = Next::List,
            // The server has never reached this version, as after a restore of etcd. Ask for the present instead.
            Error::Status(status) if status.message.contains("Too large resource version") => {
                (self.next, self.version) = (Next::List, String::new());
            }
            // Clusters before 1.33 have no ServiceCIDRs, or do not let the proxy read them.
            Error::Status(api::Status { code: 403 | 404, .. }) if T::KIND == Kind::ServiceCidr => {
                debug!(%error, "going without ServiceCIDRs");
                self.with.freshness.followed(T::KIND);
                self.next = Next::List;
                self.with.sink.send(vec![Update::ListStarted(T::KIND), Update::ListFinished(T::KIND)]).await;
                tokio::time::sleep(Duration::from_secs(fastrand::u32(WATCH_SECONDS).into())).await;
            }
            // Resuming would meet the same event again.
            Error::Protobuf(_) | Error::Json(_) => {
                self.next = Next::List;
                return false;
            }
            _ => return false,
        }
        true
    }

    async fn list(&mut self) -> Result<bool, Error> {
        let mut parameters = ListParams {
            label_selector: label_selector(T::KIND),
            field_selector: self.field_selector(),
            ..ListParams::default()
        };
        if !self.version.is_empty() {
            parameters = parameters.at(&self.version).matching(VersionMatch::NotOlderThan);
        }
        let mut request = Self::resource().list(&parameters);
        let gzip = http::HeaderValue::from_static("gzip");
        request.iter_mut().for_each(|it| _ = it.headers_mut().insert(http::header::ACCEPT_ENCODING, gzip.clone()));
        let mut reader = self.get(request, PATIENCE).await?;
        let (mut updates, mut count) = (vec![Update::ListStarted(T::KIND)], 0);
        self.last_change = None;
        while let Some(bytes) = reader.item().await? {
            let (object, version) = self.read(reader.encoding, &bytes)?;
            LastChange::note(&mut self.last_change, &object.name, &version, false);
            updates.push(Update::Object(object));
            count += 1;
            if updates.len() >= OBJECTS_PER_MESSAGE {
                self.with.sink.send(std::mem::take(&mut updates)).await;
            }
        }
        updates.push(Update::ListFinished(T::KIND));
        if T::KIND == Kind::Node && !self.widening.is_narrow() {
            self.widening = Widening::Wide;
            updates.push(Update::AllNodesListed(true));
        }
        self.with.sink.send(updates).await;
        (self.next, self.version) = (Next::Watch, reader.list_version);
        (self.listed_objects, self.precaution) = (count, None);
        Ok(true)
    }

    fn list_spread(&self) -> Duration {
        (LIST_SPREAD[0] * self.listed_objects).min(LIST_SPREAD[1])
    }

    fn seconds_until_precaution(&self) -> Option<u32> {
        self.precaution.map(|at| at.saturating_duration_since(Instant::now()).as_secs() as u32)
    }

    /// Decides between resuming the watch and listing again.
    async fn check(&mut self, broke_at: Instant) -> Result<bool, Error> {
        let any =
            Name::new(if matches!(T::KIND, Kind::Node | Kind::ServiceCidr) { "" } else { "default" }, &self.with.node);
        let object = self.last_change.as_ref().map_or(&any, |last| &last.object);
        let parameters = ListParams {
            label_selector: label_selector(T::KIND),
            field_selector: Some(format!("metadata.name={}", object.name())),
            ..ListParams::default()
        };
        let mut reader = self.get(Self::resource_in(object.namespace()).list(&parameters), PATIENCE).await?;
        let mut of_object = None;
        while let Some(bytes) = reader.item().await? {
            of_object = Some(reader.encoding.decode::<api::AnyObject>(&bytes)?.metadata.resource_version);
        }
        let present = Present { version: &reader.list_version, of_object: of_object.as_deref() };
        if !rewind::follows_on(&self.version, self.last_change.as_ref(), &present) {
            let (kind, seen, present) = (T::KIND.name(), &self.version, present.version);
            info!(kind, seen, present, "the API server's history may have been wound back; listing again");
            // The server's cache may not have reached its present version, and the one seen will do if that has.
            let is_reached = rewind::follows_on(&self.version, None, &Present { version: present, of_object: None });
            self.version = if is_reached { std::mem::take(&mut self.version) } else { String::new() };
            self.next = Next::List;
        } else {
            self.next = Next::Watch;
            if broke_at.elapsed() >= LONG_OUTAGE {
                self.precaution =
                    self.precaution.or(Some(Instant::now() + self.list_spread().mul_f64(fastrand::f64())));
            }
        }
        Ok(true)
    }

    async fn watch_until_widened(&mut self) -> Result<bool, Error> {
        let (Widening::Narrow(from, was_forbidden), sink) = (self.widening, self.with.sink.clone()) else {
            return self.watch().await;
        };
        let wanted = async {
            tokio::time::sleep_until(from.into()).await;
            let began = Instant::now();
            sink.all_nodes_wanted().await;
            // An agent that is not just starting has learnt of it in the same moment as all others.
            tokio::time::sleep(began.elapsed().min(WIDENING_SPREAD).mul_f64(fastrand::f64())).await;
        };
        tokio::select! {
            result = self.watch() => return result,
            () = wanted => info!("following every Node, as port ranges must keep off their addresses"),
        }
        (self.next, self.widening) = (Next::List, Widening::Trying(Instant::now(), was_forbidden));
        Ok(true)
    }

    /// Returns whether it ran its course.
    async fn watch(&mut self) -> Result<bool, Error> {
        let seconds = self.seconds_until_precaution().map_or_else(|| fastrand::u32(WATCH_SECONDS), |it| it.max(1));
        let started = Instant::now();
        let parameters = WatchParams {
            label_selector: label_selector(T::KIND),
            field_selector: self.field_selector(),
            ..WatchParams::default()
        };
        let request = Self::resource().watch(&parameters.timeout(seconds), &self.version);
        let mut reader = self.get(request, Duration::from_secs(seconds.into()) + PATIENCE).await?;
        // Until the precaution is taken, nothing shows that the state is right.
        if self.precaution.is_none() {
            self.with.freshness.followed(T::KIND);
        }
        self.watching_since = Some(Instant::now());
        while let Some((event, bytes)) = reader.event().await? {
            self.version = match event.as_str() {
                "ERROR" => return Err(Error::Status(reader.encoding.decode(&bytes)?)),
                "BOOKMARK" => reader.encoding.decode::<api::AnyObject>(&bytes)?.metadata.resource_version,
                _ => {
                    let (object, version) = self.read(reader.encoding, &bytes)?;
                    LastChange::note(&mut self.last_change, &object.name, &version, event == "DELETED");
                    let object = if event == "DELETED" { Object::deleted(T::KIND, object.name) } else { object };
                    self.with.sink.send(vec![Update::Object(object)]).await;
                    version
                }
            };
        }
        Ok(started.elapsed() + Duration::from_secs(1) >= Duration::from_secs(seconds.into()))
    }

    /// An object and its resource version. One that does not decode is named, and stalls no other.
    fn read(&self, encoding: Encoding, bytes: &[u8]) -> Result<(Object, String), Error> {
        match encoding.decode::<T>(bytes) {
            Ok(mut object) => {
                Ok((object.reduce(&self.with.node), std::mem::take(&mut object.metadata().resource_version)))
            }
            Err(error) => {
                let metadata = encoding.decode::<api::AnyObject>(bytes)?.metadata;
                let cause = format!("cannot be decoded: {error}");
                Ok((Object::unreadable(T::KIND, metadata.full_name(), cause), metadata.resource_version))
            }
        }
    }

    async fn get(
        &self,
        request: Result<http::Request<Vec<u8>>, kube::core::request::Error>,
        patience: Duration,
    ) -> Result<Reader, Error> {
        let mut request = request.map_err(|error| Box::new(kube::Error::BuildRequest(error)))?;
        let accept = match self.with.encoding {
            Encoding::Protobuf => "application/vnd.kubernetes.protobuf,application/json",
            Encoding::Json => Encoding::Json.media_type(),
        };
        request.headers_mut().insert(http::header::ACCEPT, http::HeaderValue::from_static(accept));
        let response = tokio::time::timeout(PATIENCE, self.with.client.send(request.map(Into::into))).await;
        Reader::open(response.map_err(|_| Error::Silent(PATIENCE))?.map_err(Box::new)?, patience).await
    }

    fn resource() -> kube::core::Request {
        Self::resource_in("")
    }

    fn resource_in(namespace: &str) -> kube::core::Request {
        let scope = if namespace.is_empty() { String::new() } else { format!("namespaces/{namespace}/") };
        kube::core::Request::new(match api::resource(T::KIND) {
            ("", plural) => format!("/api/v1/{scope}{plural}"),
            (group, plural) => format!("/apis/{group}/v1/{scope}{plural}"),
        })
    }

    fn field_selector(&self) -> Option<String> {
        self.widening.is_narrow().then(|| format!("metadata.name={}", self.with.node))
    }
}
