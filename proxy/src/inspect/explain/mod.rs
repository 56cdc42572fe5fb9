//! `fairlead explain`: the model's answer for a target, beside what the kernel says.

mod report;
mod witness;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use model::{Class, Family, Frontend, Host, Model, Name, Packet, Protocol, Route, ServicePort, Table, Verdict};

pub use self::report::Explanation;
use self::report::{Action, Excluded, Finding, Way};
use super::protocol::Named;
use super::services::Entry;
use super::target::Target;
use crate::node::addresses;
use crate::stages::PortStatus;
use crate::view::View;

/// The client's address, and the interface that leads to it.
type Client = (IpAddr, Option<String>);

/// A frontend that the target names.
struct Match {
    port: Arc<ServicePort>,
    frontend: Frontend,
    status: PortStatus,
    finding: Finding,
}

pub async fn gather(view: &Arc<View>, target: Target, from: Option<IpAddr>) -> Result<Explanation, String> {
    let client = match from.map(|address| address.to_canonical()) {
        Some(address) => Some((address, addresses::interface_towards(address).await)),
        None => None,
    };
    let (mut matches, mut problems) = view.ask(move |view| plan(view, &target, client.as_ref())).await;
    let local_addresses = Family::ALL.map(|family| view.tables[family].read().host.local_addresses.clone()).concat();
    witness::add_kernel(view.surveyor, &mut matches).await?;
    let matches =
        crate::off_thread(move || witness::add_flows(&mut matches, &local_addresses).map(|()| matches)).await?;
    for Match { finding, .. } in &matches {
        let place = &finding.entry.place;
        problems.extend((!finding.kernel.agrees).then(|| format!("{place}: the kernel differs from the plan")));
        let is_dead = finding.ways.iter().all(|way| way.action != Action::Forward);
        problems.extend(
            finding.ways.first().filter(|_| is_dead).map(|way| format!("{place} forwards nothing: {}", way.cause)),
        );
    }
    Ok(Explanation { frontends: matches.into_iter().map(|it| it.finding).collect(), problems })
}

fn plan(view: &View, target: &Target, client: Option<&Client>) -> (Vec<Match>, Vec<String>) {
    let (mut matches, mut problems) = (Vec::new(), Vec::new());
    for &family in view.families.iter().filter(|family| client.is_none_or(|(address, _)| family.holds(*address))) {
        let (ports, host) = (view.ports(family), view.tables[family].read().host.clone());
        let found = find(&ports, &host, target);
        if let Some(failure) = view.health.of(family).failure.filter(|_| !found.is_empty()) {
            problems.push(format!("the {family} rules cannot be written: {failure}"));
        }
        for (port, frontend, destination) in found {
            let (status, entry) = (view.status(port), Entry::new(port, frontend));
            let (model, table) = (view.model.read(), view.tables[family].read());
            problems
                .extend(table.why_left_out(port).map(|cause| format!("{} is not programmed: {cause}", entry.place)));
            let finding = Finding {
                entry,
                allowed_sources: (frontend.allowed_sources.as_ref())
                    .map(|list| list.ranges().iter().map(ToString::to_string).collect()),
                affinity_seconds: port.affinity_seconds,
                ways: ways(&model, &table, port, frontend, destination, client),
                paths: Vec::new(),
                flows: Default::default(),
                kernel: Default::default(),
            };
            matches.push(Match { port: port.clone(), frontend: frontend.clone(), status, finding });
        }
    }
    if let Target::Service { namespace, name, .. } = target {
        let (name, model) = (Name::new(namespace, name), view.model.read());
        problems.extend(
            model.notices().filter(|it| it.object == name && it.leaves_something_out()).map(|it| it.message.clone()),
        );
    }
    if matches.is_empty() {
        problems.push(no_match(view, target, client));
    }
    (matches, problems)
}

/// Each with the address that a client would dial. A NodePort has none if no address serves it.
fn find<'a>(
    ports: &'a [Arc<ServicePort>],
    host: &Host,
    target: &Target,
) -> Vec<(&'a Arc<ServicePort>, &'a Frontend, Option<SocketAddr>)> {
    match target {
        Target::Address { address, protocol } => {
            let is_wanted =
                |it: &Protocol| host.family.holds(address.ip()) && protocol.is_none_or(|only| only == Named(*it));
            let with_key = |key| ports.iter().find_map(|port| Some((port, port.frontend(&key)?, Some(*address))));
            Protocol::ALL
                .into_iter()
                .filter(is_wanted)
                .filter_map(|it| host.keys_dialled(*address, it).find_map(with_key))
                .collect()
        }
        Target::Service { namespace, name, port: wanted } => {
            let (name, serving) = (Name::new(namespace, name), host.node_port_addresses().find(|it| !it.is_loopback()));
            let is_wanted = |port: &&Arc<ServicePort>| {
                let has_number = |text: &String| port.frontends.iter().any(|it| it.key.port.to_string() == *text);
                port.id.service == name
                    && wanted.as_ref().is_none_or(|text| *port.id.name == **text || has_number(text))
            };
            let mut ports = Vec::from_iter(ports.iter().filter(is_wanted));
            ports.sort_by_key(|port| &port.id);
            let dialled = move |it: &Frontend| Some(SocketAddr::new(it.key.address.or(serving)?, it.key.port));
            ports.into_iter().flat_map(|port| port.frontends.iter().map(move |it| (port, it, dialled(it)))).collect()
        }
    }
}

fn as_packet<'a>(
    host: &Host,
    (source, interface): &'a Client,
    destination: SocketAddr,
    protocol: Protocol,
) -> Packet<'a> {
    let interface = (!host.is_local(*source)).then(|| interface.as_deref().unwrap_or_default());
    Packet { source: *source, interface, destination, protocol }
}

fn ways(
    model: &Model,
    table: &Table,
    port: &ServicePort,
    frontend: &Frontend,
    destination: Option<SocketAddr>,
    client: Option<&Client>,
) -> Vec<Way> {
    let (host, protocol) = (&table.host, frontend.key.protocol);
    let blocked = |from: &str, action, cause: &str| {
        vec![Way {
            from: vec![from.into()],
            action,
            masquerade: false,
            cause: cause.into(),
            backends: vec![],
            excluded: vec![],
        }]
    };
    let Some(destination) = destination.filter(|it| host.route(frontend, it.ip(), Class::Outside).is_some()) else {
        return blocked("any", Action::Untouched, "--nodeport-addresses does not select this address");
    };
    let way = |class: Class| {
        let route = host.route(frontend, destination.ip(), class).unwrap_or(frontend.routes.outside);
        let (action, masquerade) = match route {
            Route::Forward { masquerade, .. } => (Action::Forward, masquerade),
            Route::Drop => (Action::Drop, false),
            Route::RejectIfLocal if !host.is_local(destination.ip()) => (Action::Untouched, false),
            Route::Reject | Route::RejectIfLocal => (Action::Reject, false),
        };
        let excluded = |(at, reason): (SocketAddr, &str)| Excluded {
            address: at.ip(),
            port: Some(at.port()).filter(|it| *it != 0),
            reason: reason.into(),
        };
        Way {
            from: vec![class.name().into()],
            action,
            masquerade,
            cause: model.cause(frontend, class).into(),
            backends: route.list().map_or(Vec::new(), |list| port.pool.sorted(list).collect()),
            excluded: model.exclusions(port, route).into_iter().map(excluded).collect(),
        }
    };
    let Some(client) = client else {
        let mut ways =
            Vec::from_iter(Class::ALL.into_iter().filter(|it| *it != Class::Pod || host.pods.is_some()).map(way));
        ways.dedup_by(|later, earlier| {
            let is_same =
                (later.action, later.masquerade, &later.cause) == (earlier.action, earlier.masquerade, &earlier.cause);
            earlier.from.extend(later.from.iter().filter(|_| is_same).cloned());
            is_same
        });
        return ways;
    };
    let packet = as_packet(host, client, destination, protocol);
    let class = host.classify(&packet);
    if !frontend.admits(client.0) {
        return blocked(class.name(), Action::Drop, "the source is outside loadBalancerSourceRanges");
    }
    let mut way = way(class);
    if !way.masquerade && matches!(table.verdict(&packet), Verdict::Forward(choices) if choices.iter().any(|it| it.1)) {
        way.cause += "; the rules masquerade a client that is sent to itself";
    }
    vec![way]
}

fn no_match(view: &View, target: &Target, client: Option<&Client>) -> String {
    let model = view.model.read();
    match target {
        _ if !model.is_complete() => "the agent has not yet listed every kind of object; see fairlead status".into(),
        Target::Address { address, .. } if client.is_some_and(|it| Family::of(it.0) != Family::of(address.ip())) => {
            "the client and the target are of different address families".into()
        }
        Target::Address { address, protocol } => {
            let own = (Family::of(address.ip()).localhost(), None);
            let (table, protocol) =
                (view.tables[Family::of(address.ip())].read(), protocol.map_or(Protocol::Tcp, |it| it.0));
            let fate = match table.verdict(&as_packet(&table.host, client.unwrap_or(&own), *address, protocol)) {
                Verdict::Reject => "it is rejected, as an unused port of a cluster IP",
                Verdict::Drop => "it is dropped, as an unallocated address of a ServiceCIDR",
                _ => "Fairlead leaves it alone",
            };
            format!("no frontend matches {address}; {fate}")
        }
        Target::Service { namespace, name, .. } if model.service_uid(&Name::new(namespace, name)).is_some() => {
            "the Service has no such port in this address family; fairlead services lists its frontends".into()
        }
        Target::Service { .. } => {
            "this node knows no such Service; it does not exist, or is headless, an ExternalName or another proxy's"
                .into()
        }
    }
}
