//! Why the plan is as it is, in the terms of the objects and the settings. Only `fairlead explain` asks.

use std::net::SocketAddr;

use super::backends::Candidates;
use super::net::Family;
use super::objects::Endpoint;
use super::plan::{Class, Frontend, FrontendKind, Route, ServicePort};
use super::state::Model;
use super::{List, State};

impl Model {
    /// Each endpoint that `route` cannot lead to, and why. One whose slice lacks the port has port 0.
    pub fn exclusions(&self, port: &ServicePort, route: Route) -> Vec<(SocketAddr, &'static str)> {
        let (Some(service), slices) = self.objects_of(&port.id.service) else { return Vec::new() };
        let is_this = |it: &&super::objects::Port| it.name == port.id.name && it.protocol == port.id.protocol;
        let Some(declared) = service.ports.iter().find(is_this) else { return Vec::new() };
        let family = Family::of(port.cluster_ip);
        let slices = Vec::from_iter(slices.iter().map(|(_, it)| it).filter(|it| it.family == family).cloned());
        let candidates = Candidates::gather(&slices, declared);
        let is_too_large = self.notices().any(|it| it.object == port.id.service && it.reason == "TooLarge");
        let list = route.list().unwrap_or(if route == Route::Drop { List::Local } else { List::Cluster });
        let by_node = candidates.for_this_node(self.settings.node_hints).is_some();
        let reason = |backend: &SocketAddr, endpoint: &Endpoint| match endpoint {
            _ if list == List::Local && !endpoint.local => "not local",
            _ if port.pool.state(*backend) == Some(State::Ejected) => "ejected",
            Endpoint { ready: false, terminating: true, .. } => "terminating",
            Endpoint { ready: false, .. } => "not ready",
            _ if is_too_large => "the Service is too large",
            _ if by_node => "another node",
            _ => "another zone",
        };
        let passed_over = candidates.all().filter(|(backend, _)| !port.pool.has(list, *backend));
        let known: std::collections::HashSet<_> = candidates.all().map(|(backend, _)| backend.ip()).collect();
        let portless = slices.iter().flat_map(|slice| &slice.endpoints).filter(|it| !known.contains(&it.address));
        let mut all: Vec<_> = (passed_over.map(|(backend, endpoint)| (backend, reason(&backend, endpoint))))
            .chain(portless.map(|endpoint| ((endpoint.address, 0).into(), "no such port name")))
            .collect();
        all.sort_unstable();
        all.dedup();
        all
    }

    /// The setting behind what `frontend` does with a source of this class.
    pub fn cause(&self, frontend: &Frontend, class: Class) -> &'static str {
        let is_internal = frontend.kind == FrontendKind::ClusterIp;
        let is_local_policy = frontend.routes.outside.list() != Some(List::Cluster);
        match frontend.routes.of(class) {
            Route::Reject | Route::RejectIfLocal => "the Service has no ready or serving endpoint for this port",
            Route::Drop if is_internal => "internalTrafficPolicy is Local, and this node has no endpoint",
            Route::Drop => "externalTrafficPolicy is Local, and this node has no endpoint",
            Route::Forward { list, masquerade } if is_internal => match (list, masquerade) {
                (List::Cluster, false) => "internalTrafficPolicy is Cluster",
                (List::Local, false) => "internalTrafficPolicy is Local",
                (List::Cluster, true) if self.settings.masquerade_all => "--masquerade-all",
                (List::Local, true) if self.settings.masquerade_all => {
                    "internalTrafficPolicy is Local; --masquerade-all"
                }
                (List::Cluster, true) => "the source is no pod by --detect-local-mode",
                (List::Local, true) => "internalTrafficPolicy is Local; the source is no pod by --detect-local-mode",
            },
            Route::Forward { .. } if !is_local_policy => "externalTrafficPolicy is Cluster",
            Route::Forward { list: List::Local, .. } => "externalTrafficPolicy is Local",
            Route::Forward { .. } => "externalTrafficPolicy is Local, which does not bind sources in the cluster",
        }
    }
}
