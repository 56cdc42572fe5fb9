//! Firewalls that drop Service traffic, and those that Fairlead's accept rules or its edge path pass by.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use super::Finding;
use super::journeys::{Journey, Journeys, Kind};
use super::neighbours::some_of;
use super::traffic::Traffic;
use crate::inspect::rules::{Action, End, Hook, Packet, Rules, Table, Walk};

/// Where Calico and kube-router enforce NetworkPolicy.
const POLICY_CHAINS: [&str; 2] = ["cali-FORWARD", "KUBE-ROUTER-FORWARD"];

/// A chain that stands in a journey's way.
struct Block<'a> {
    journey: &'a Journey,
    table: &'a Table,
    chain: &'a str,
    is_sure: bool,
}

/// `excused` says to which tables the mode will add accept rules once it runs.
pub fn check(rules: &Rules, traffic: &Traffic, families: &[Journeys], excused: impl Fn(&Table) -> bool) -> Finding {
    let (mut blocks, mut cuts_pods_off) = (Vec::new(), false);
    for journeys in families {
        let mut pods_are_blocked = Vec::new();
        for journey in journeys.all.iter().filter(|journey| journey.edge_frontend.is_none()) {
            let found = Vec::from_iter(blocks_of(rules, journey).filter(|block| !excused(block.table)));
            if journey.kind == Kind::FromPods && journey.hook() == Hook::Forward {
                pods_are_blocked.push(found.iter().any(|block| block.is_sure));
            }
            blocks.extend(found);
        }
        // A firewall may be meant to keep some clients or backends out, but hardly all.
        cuts_pods_off |= !pods_are_blocked.is_empty() && !pods_are_blocked.contains(&false);
    }
    if blocks.is_empty() {
        return Finding::ok("firewall", "no policy drops Service traffic");
    }
    let chains = some_of(blocks.iter().map(|block| block.table.title(block.chain)));
    let kinds = BTreeSet::from_iter(blocks.iter().map(|block| block.journey.kind));
    let victims = kinds.iter().filter_map(|kind| {
        blocks.iter().filter(|block| block.journey.kind == *kind).min_by_key(|block| !block.is_sure).map(victim)
    });
    let message = format!("Service traffic is not let through {chains}: {}", Vec::from_iter(victims).join("; "));
    let cures = BTreeSet::from_iter(blocks.iter().map(|block| cure(block, traffic)));
    let finding = if cuts_pods_off { Finding::problem } else { Finding::warning };
    finding("firewall", message, Vec::from_iter(cures).join("; "))
}

fn blocks_of<'a>(rules: &'a Rules, journey: &'a Journey) -> impl Iterator<Item = Block<'a>> {
    stops(rules, journey.hook(), &journey.packet).map(|(table, chain, is_sure)| Block {
        journey,
        table,
        chain,
        is_sure,
    })
}

/// The base chains that drop the packet, each with whether that is sure.
pub fn stops<'a>(rules: &'a Rules, hook: Hook, packet: &'a Packet) -> impl Iterator<Item = (&'a Table, &'a str, bool)> {
    rules.at(packet.family, hook).filter_map(move |(table, base)| {
        let walk = Walk::new(table, base, packet);
        let is_sure = walk.must_be(End::Refused);
        // A drop deeper down that depends on what is not known here is a policy engine at work.
        let is_default = walk.is_usually(End::Refused, &base.chain)
            || (table.name == "firewalld"
                && walk.can_be(End::Refused).is_some_and(|it| walk.is_usually(End::Refused, it)));
        (is_sure || is_default).then_some((table, &*base.chain, is_sure))
    })
}

fn victim(Block { journey, is_sure, .. }: &Block<'_>) -> String {
    let whose = match journey.kind {
        Kind::FromPods => "pods' connections",
        Kind::FromOutside => "outside clients' connections",
        Kind::FromOtherNodes => "connections from other nodes",
        Kind::HealthCheck => "load balancers' health checks",
        Kind::Any => "translated connections",
    };
    let Packet { destination, port, protocol, .. } = journey.packet;
    let example = destination.zip(port).zip(protocol);
    let example = example.map(|(to, protocol)| format!(", as to {}/{protocol}", SocketAddr::from(to)));
    // The balancers' addresses are not known, and a firewall may admit just those.
    let is_sure = *is_sure && !matches!(journey.kind, Kind::HealthCheck);
    format!("{whose} {} dropped{}", if is_sure { "are" } else { "may be" }, example.unwrap_or_default())
}

fn cure(Block { journey, table, .. }: &Block<'_>, traffic: &Traffic) -> String {
    let pods = traffic.pod_range(journey.packet.family).map_or("POD_RANGE".into(), |range| range.to_string());
    let is_ufw = table.has_chain("ufw");
    let is_for_pod = traffic.pod_range(journey.packet.family).zip(journey.packet.destination);
    let is_for_pod = is_for_pod.map_or(!journey.packet.is_for_node, |(range, address)| range.contains(&address));
    let trust = |range| format!("firewall-cmd --permanent --zone=trusted --add-source={range}, and reload");
    match journey.kind {
        Kind::HealthCheck => "open each Service's healthCheckNodePort to the load balancers".into(),
        Kind::FromOtherNodes
            if table.name == "firewalld" && journey.packet.source != traffic.pod_range(journey.packet.family) =>
        {
            trust("NODE_RANGE")
        }
        _ if table.name == "firewalld" => trust(&pods),
        Kind::FromPods if is_ufw && journey.packet.is_for_node => format!("ufw allow from {pods}"),
        Kind::FromPods if is_ufw => format!("ufw route allow from {pods}"),
        Kind::FromOutside | Kind::FromOtherNodes if is_ufw && is_for_pod => format!("ufw route allow to {pods}"),
        Kind::FromPods => format!("accept packets from {pods} there, after any NetworkPolicy"),
        Kind::FromOtherNodes => format!("accept packets to {pods} there, after any NetworkPolicy"),
        Kind::FromOutside | Kind::Any => "accept ct status dnat (--ctstate DNAT) there, after any NetworkPolicy".into(),
    }
}

/// The iptables mode accepts what it masquerades, so a policy that comes after its jump never sees that.
pub fn check_policies(rules: &Rules) -> Option<Finding> {
    let overtaken = rules.tables.iter().filter_map(|table| table.chains.get("FORWARD")).find_map(|rules| {
        let jumps = rules.iter().filter_map(|it| if let Action::Jump(chain) = &it.action { Some(chain) } else { None });
        jumps.skip_while(|chain| *chain != "FL-FORWARD").find(|chain| POLICY_CHAINS.contains(&chain.as_str()))
    })?;
    Some(Finding::warning(
        "policy order",
        format!("FL-FORWARD accepts masqueraded connections before {overtaken} can judge them"),
        "restart the policy engine if it does not move its jump back to the top, or use the nftables mode",
    ))
}

/// `None` unless the edge path carries something.
pub fn check_edge(rules: &Rules, families: &[Journeys]) -> Option<Finding> {
    let mut taken = families.iter().flat_map(|it| &it.all).filter_map(|it| Some((it, it.edge_frontend?))).peekable();
    taken.peek()?;
    let (mut drops, mut snats) = (Vec::new(), Vec::new());
    for (journey, frontend) in taken {
        // Any client's, as a rule that keeps one out is lost too.
        let forwarded = Packet { source: None, ..journey.packet.clone() };
        let (destination, port) = (Some(frontend.ip()), Some(frontend.port()));
        let arriving = Packet { destination, port, is_translated: false, mark: None, ..forwarded.clone() };
        for (hook, packet) in [(Hook::Prerouting, &arriving), (Hook::Forward, &forwarded)] {
            for (table, base) in rules.at(packet.family, hook).filter(|(_, base)| !base.is_nat) {
                drops.extend(Walk::new(table, base, packet).can_be(End::Refused).map(|chain| table.title(chain)));
            }
        }
        // A masquerade would choose the address that the edge path does.
        for (table, base) in rules.at(forwarded.family, Hook::Postrouting).filter(|(_, base)| base.is_nat) {
            snats.extend(Walk::new(table, base, &forwarded).can_be(End::Translated).map(|chain| table.title(chain)));
        }
    }
    let leave_out = "take the device out of --ebpf-edge-devices";
    let drops = (!drops.is_empty()).then(|| format!("be dropped in {}", some_of(drops)));
    let snats = (!snats.is_empty()).then(|| format!("get another source address in {}", some_of(snats)));
    let cure = if snats.is_some() { leave_out.into() } else { format!("use loadBalancerSourceRanges, or {leave_out}") };
    let fates = Vec::from_iter(drops.into_iter().chain(snats));
    Some(if fates.is_empty() {
        Finding::ok("edge path", "it passes by no rule that would drop its connections or change their source")
    } else {
        let message = format!("it forwards connections that could {}", fates.join(", or "));
        Finding::warning("edge path", message, format!("if that is not wanted, {cure}"))
    })
}
