//! Other programs' nat rules that get a Service's packets before Fairlead does.

use std::net::IpAddr;

use model::Family;

use super::Finding;
use super::journeys::Journeys;
use super::neighbours::some_of;
use super::traffic::{Dialled, Traffic};
use crate::config::Mode;
use crate::inspect::rules::{Base, DNAT_PRIORITY, End, Hook, Packet, Rules, Table, Walk};

const CHECK: &str = "nat order";

struct Capture<'a> {
    frontend: &'a Dialled,
    place: String,
    is_sure: bool,
}

pub fn check(rules: &Rules, traffic: &Traffic, families: &[Journeys], mode: Mode, local: &[IpAddr]) -> Finding {
    let mut captures = Vec::new();
    for Journeys { family, of_pod, of_stranger, .. } in families {
        let (anyone, node) = (Packet::any(*family), Packet { is_from_node: true, ..Packet::any(*family) });
        for (hook, clients) in [(Hook::Prerouting, &[of_pod, of_stranger, &anyone][..]), (Hook::Output, &[&node])] {
            let Some(ours) = own_priority(rules, *family, hook, mode) else { continue };
            for (table, base) in rules.at(*family, hook).filter(|(_, base)| base.is_nat && base.priority <= ours) {
                // Of two chains with one priority the newer goes first, and the kernel does not say which that is.
                let is_first = base.priority < ours || table.is_ours();
                for frontend in traffic.frontends.iter().filter(|frontend| family.holds(frontend.address.ip())) {
                    captures.extend(clients.iter().filter_map(|client| {
                        let capture = capture(table, base, frontend, client, local)?;
                        Some(Capture { is_sure: capture.is_sure && is_first, ..capture })
                    }));
                }
            }
        }
    }
    let is_sure = captures.iter().any(|capture| capture.is_sure);
    captures.retain(|capture| capture.is_sure == is_sure);
    if captures.is_empty() {
        return Finding::ok(CHECK, "no other program's nat rule gets a Service's packets first");
    }
    let places = some_of(captures.iter().map(|capture| capture.place.clone()));
    let frontends = some_of(captures.iter().map(|Capture { frontend, .. }| {
        reports::table::plain(&format!("{} at {}/{}", frontend.service, frontend.address, frontend.protocol))
    }));
    let cure = match mode {
        Mode::Iptables => "narrow that rule, or move it behind the jump to FL-SERVICES or to a priority above -100",
        _ => "narrow that rule, or give its chain the priority dstnat or a later one",
    };
    match is_sure {
        true => Finding::problem(CHECK, format!("a rule of {places} takes connections to {frontends}"), cure),
        false => Finding::warning(CHECK, format!("a rule of {places} may take connections to {frontends}"), cure),
    }
}

fn capture<'a>(
    table: &Table,
    base: &Base,
    frontend: &'a Dialled,
    client: &Packet,
    local: &[IpAddr],
) -> Option<Capture<'a>> {
    let packet = Packet {
        protocol: Some(frontend.protocol),
        destination: Some(frontend.address.ip()),
        port: Some(frontend.address.port()),
        is_for_node: local.contains(&frontend.address.ip()),
        ..client.clone()
    };
    let walk = Walk::new(table, base, &packet);
    // In the chain that holds our jump, whatever ends the walk early keeps the packet from us.
    let is_kept = table.is_ours() && walk.can_be(End::Ours).is_none();
    let chain = walk.can_be(End::Translated).or(walk.can_be(End::Accepted).filter(|_| is_kept))?;
    Some(Capture { frontend, place: table.title(chain), is_sure: is_kept || walk.must_be(End::Translated) })
}

/// Read from the kernel, as the earlier of Fairlead's two chains acts only behind its gate.
fn own_priority(rules: &Rules, family: Family, hook: Hook, mode: Mode) -> Option<i32> {
    let of = |name: &'static str| {
        rules.at(family, hook).filter(move |(table, base)| table.name == name && base.is_nat).map(|it| it.1.priority)
    };
    match mode {
        Mode::Iptables => Some(DNAT_PRIORITY),
        _ => {
            let gate = of("kube-proxy").chain(of("fairlead-gate")).min();
            of("fairlead").filter(|ours| gate.is_some_and(|gate| gate < *ours)).min().or(of("fairlead").max())
        }
    }
}
