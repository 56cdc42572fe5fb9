//! The edge path: BPF forwards flows from outside to other nodes, and the tables beneath serve whatever it passes.

mod bequest;
mod devices;
mod expiry;
mod helpers;
mod keeper;
mod plan;
mod ports;
mod seed;
mod wiring;
mod xdp;

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;

use ebpf::edge::{Door, Offer};

pub use self::bequest::hand_flows_to_conntrack;
pub use self::devices::follow_devices;
pub use self::keeper::Keeper;
use self::plan::{Plan, door, is_exposed, terms};
pub use self::ports::source_ports;
use crate::dataplane::nftables::tags;
use crate::dataplane::survey::{Count, Fate};
use crate::dataplane::{Account, Dataplane, Error, Reconciled};
use crate::model::{Change, Family, Frontend, FrontendKind, Host, PortId, Protocol, ServicePort};

pub struct Edge {
    beneath: Box<dyn Dataplane>,
    /// Shared by both families, as a device has one program.
    keeper: Arc<Keeper>,
    family: Family,
    /// `None` until the first reconcile.
    host: Option<Host>,
    local_addresses: HashSet<IpAddr>,
    ports: HashMap<PortId, Arc<ServicePort>>,
    needs_repair: bool,
}

impl Edge {
    pub fn new(beneath: Box<dyn Dataplane>, keeper: Arc<Keeper>, family: Family) -> Self {
        let (host, local_addresses, ports, needs_repair) = Default::default();
        Self { beneath, keeper, family, host, local_addresses, ports, needs_repair }
    }

    /// The frontends that the program must know, if only to leave them alone: it would take one that is on the node's
    /// own address for the NodePort of the same number.
    fn known<'a>(&self, port: &'a ServicePort) -> Vec<(Door, &'a Frontend)> {
        let is_carried = port.id.protocol == Protocol::Tcp || (port.id.protocol == Protocol::Udp && self.keeper.udp);
        let is_local = |it: &Frontend| it.key.address.is_some_and(|address| self.local_addresses.contains(&address));
        let known =
            port.frontends.iter().filter(|it| is_carried && (it.kind != FrontendKind::ClusterIp || is_local(it)));
        // A balancer may claim the unspecified address, which no packet has and which would stand for a NodePort.
        let known = known.filter(|it| it.key.address.is_none_or(|address| !address.is_unspecified()));
        known.map(|frontend| (door(self.family, frontend.key), frontend)).collect()
    }

    /// Call once the rules have the port, as the backends go in their order there.
    fn offer(&mut self, port: &ServicePort, frontend: &Frontend) -> Offer {
        let Ok(list) = terms(port, frontend) else { return Offer::default() };
        let slots = self.beneath.slots(&port.id, list).into_iter().enumerate();
        let anyone = || vec![ipnet::IpNet::new_assert(self.family.unspecified(), 0)];
        Offer {
            backends: slots.map(|(slot, backend)| (backend, tags::of_slot(slot))).collect(),
            sources: frontend.allowed_sources.as_deref().map_or_else(anyone, <[_]>::to_vec),
        }
    }

    fn offers<'a>(&mut self, ports: impl Iterator<Item = &'a Arc<ServicePort>>) -> Vec<(Door, Offer)> {
        let mut offers = Vec::new();
        for port in ports {
            offers.extend(self.known(port).into_iter().map(|(door, frontend)| (door, self.offer(port, frontend))));
        }
        offers
    }

    /// Makes new frontends known before the rules serve them, so that the flows which the kernel starts stay with it.
    /// Returns whether there were any.
    fn announce<'a>(&self, ports: impl Iterator<Item = &'a Arc<ServicePort>>) -> Result<bool, ebpf::Error> {
        let doors = Vec::from_iter(ports.flat_map(|port| self.known(port)).map(|(door, _)| door));
        let announced = self.keeper.with_frontends(|frontends| {
            doors
                .into_iter()
                .try_fold(false, |any, it| Ok(!frontends.has(it) && frontends.set(it, Offer::default())? || any))
        });
        announced.unwrap_or(Ok(false))
    }

    /// Leaves the frontends that lose something to the rules while those change, so that no connection gets the old
    /// answer from here after another has had the new one from there.
    fn withdraw(&self, changes: &[Change]) -> Result<(), ebpf::Error> {
        let mut withdrawn = Vec::new();
        for (old, new) in changes.iter().filter_map(|change| Some((change.old.as_ref()?, change.new.as_deref()))) {
            for (door, frontend) in self.known(old) {
                let Ok(list) = terms(old, frontend) else { continue };
                let keeps_all = |new: &ServicePort| {
                    let has = |backend| new.list(list).binary_search(backend).is_ok();
                    new.frontends.contains(frontend) && terms(new, frontend).is_ok() && old.list(list).iter().all(has)
                };
                withdrawn.extend((!new.is_some_and(keeps_all)).then(|| (door, Offer::default())));
            }
        }
        self.write(withdrawn, Vec::new()).map(drop)
    }

    /// Writes `offers`, and removes the others of `former`. Returns whether anything differed.
    fn write(&self, offers: Vec<(Door, Offer)>, former: Vec<Door>) -> Result<bool, ebpf::Error> {
        let wanted = HashSet::<_>::from_iter(offers.iter().map(|(door, _)| *door));
        let written = self.keeper.with_frontends(|frontends| {
            let unwanted = Vec::from_iter(former.into_iter().filter(|door| !wanted.contains(door)));
            unwanted.iter().for_each(|door| frontends.remove(*door));
            // One failure must not leave the others as they were.
            let results = Vec::from_iter(offers.into_iter().map(|(door, offer)| frontends.set(door, offer)));
            results.into_iter().try_fold(!unwanted.is_empty(), |wrote, result| Ok(wrote | result?))
        });
        written.unwrap_or(Ok(false))
    }

    fn write_all(&mut self) -> Result<bool, ebpf::Error> {
        let Some(host) = &self.host else { return Ok(false) };
        let plan = Plan::new(host, &self.local_addresses, self.ports.values());
        let mut offers = self.offers(Vec::from_iter(self.ports.values().cloned()).iter());
        offers.extend(plan.node_port_addresses.iter().map(|address| (Door::node_address(*address), Offer::default())));
        let is_own = |door: &Door| door.is_ipv6() == (self.family == Family::V6);
        let former = self.keeper.with_frontends(|frontends| frontends.doors().filter(is_own).collect());
        let former: Vec<Door> = former.unwrap_or_default();
        // A missing frontend takes no flows until those that the kernel has started meanwhile are known.
        let is_missing = self.announce(self.ports.values());
        self.keeper.set_plan(self.family, plan);
        if !matches!(is_missing, Ok(false)) {
            self.keeper.seed_again(self.family);
        }
        let wrote = self.write(offers, former);
        if !matches!(wrote, Ok(false)) {
            self.keeper.seed_again(self.family);
        }
        Ok(is_missing? | wrote?)
    }
}

impl Dataplane for Edge {
    fn reconcile(&mut self, host: &Host, ports: &[Arc<ServicePort>]) -> Result<Reconciled, Error> {
        let mut reconciled = self.beneath.reconcile(host, ports)?;
        self.keeper.open()?;
        self.host = Some(host.clone());
        self.ports = ports.iter().map(|port| (port.id.clone(), port.clone())).collect();
        self.keeper.audit();
        reconciled.wrote |=
            self.write_all()? | self.keeper.take_damage(self.family) | std::mem::take(&mut self.needs_repair);
        Ok(reconciled)
    }

    fn update(&mut self, changes: &[Change]) -> Result<(), Error> {
        let (old, new) = (changes.iter().flat_map(|it| &it.old), changes.iter().flat_map(|it| &it.new));
        self.announce(new.clone())?;
        self.withdraw(changes)?;
        self.beneath.update(changes)?;
        old.clone().for_each(|port| drop(self.ports.remove(&port.id)));
        self.ports.extend(new.clone().map(|port| (port.id.clone(), port.clone())));
        let (offers, former) =
            (self.offers(new), old.flat_map(|port| self.known(port)).map(|(door, _)| door).collect());
        // The plan goes first, or a flow to a new backend could be taken for stale.
        if changes.iter().flat_map(|it| it.old.iter().chain(&it.new)).any(|port| is_exposed(port)) {
            self.keeper.change_plan(self.family, changes);
        }
        Ok(self.write(offers, former).map(drop)?)
    }

    fn beneath(&mut self) -> Option<&mut dyn Dataplane> {
        Some(&mut *self.beneath)
    }

    fn needs_reconcile(&mut self, thorough: bool) -> bool {
        if thorough || self.keeper.with_frontends(|frontends| frontends.needs_audit()) == Some(true) {
            self.keeper.audit();
        }
        self.needs_repair |= self.keeper.take_damage(self.family);
        self.beneath.needs_reconcile(thorough) || self.needs_repair
    }

    fn set_local_addresses(&mut self, addresses: &[IpAddr]) {
        self.beneath.set_local_addresses(addresses);
        let addresses = addresses.iter().copied().filter(|address| self.family.holds(*address)).collect();
        if self.local_addresses != addresses {
            self.local_addresses = addresses;
            self.needs_repair |= self.write_all().is_err();
        }
    }

    fn account(&mut self, port: &ServicePort) -> Account {
        let mut account = self.beneath.account(port);
        for (door, frontend) in self.known(port).into_iter().filter(|(_, it)| it.kind != FrontendKind::ClusterIp) {
            let (list, slots) = self.keeper.with_frontends(|frontends| frontends.read(door)).unwrap_or_default();
            let offered = self.offer(port, frontend).backends;
            account.map_differs |= slots.iter().map(|slot| slot.0).ne(offered.iter().map(|slot| slot.0));
            let account_of = match terms(port, frontend) {
                Ok(_) => self.keeper.describe(door),
                Err(reason) => format!("passed, because {reason}"),
            };
            account.shortcuts.push((frontend.key, format!("the edge path: {account_of}")));
            let count = |(backend, flows)| Count::new(Fate::Connected(backend), flows, (door, list));
            account.counts.extend(slots.into_iter().map(count));
        }
        account
    }
}
