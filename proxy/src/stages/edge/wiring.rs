//! Keeps the programs on the named devices, and on no others.

use std::collections::HashMap;
use std::net::IpAddr;

use ebpf::edge::{Device, EdgePath, Hook, XdpAbilities};
use model::{Family, PerFamily};
use tracing::{info, warn};

use super::devices::Link;
use super::xdp;

#[derive(Clone, Debug, PartialEq, Eq)]
enum Status {
    Tc,
    Xdp,
    /// With the reason why not at XDP.
    TcOnly(String),
    Unused(String),
}

#[derive(Default)]
pub struct Wiring {
    /// The named devices, as they are now.
    pub links: Vec<Link>,
    /// `None` before the first check.
    checked: Option<HashMap<u32, Status>>,
}

#[derive(Default)]
pub struct Findings {
    /// Whether flows may have begun on some device unseen.
    pub attached: bool,
    /// Whether someone else had detached the program.
    pub repaired: bool,
}

impl Wiring {
    /// A device is offered to new flows only while it has the program, which must translate their replies.
    pub fn check(
        &mut self,
        path: &mut EdgePath,
        hook: Hook,
        own: &PerFamily<Option<IpAddr>>,
    ) -> Result<Findings, ebpf::Error> {
        let (before, mut findings) = (self.checked.take(), Findings::default());
        let (mut statuses, mut devices) = (HashMap::new(), Vec::new());
        for link in &self.links {
            let former = before.as_ref().and_then(|it| it.get(&link.index));
            let attached = link
                .obstacle
                .map_or_else(|| path.hooks.ensure_tc(link.index).map_err(|it| it.to_string()), |it| Err(it.into()));
            let was_used = former.is_some_and(|it| !matches!(it, Status::Unused(_)));
            findings.attached |= attached.as_ref().is_ok_and(|was_missing| *was_missing || !was_used);
            findings.repaired |= was_used && attached == Ok(true);
            let status = match (attached, former) {
                (Err(reason), _) => Status::Unused(reason),
                _ if hook != Hook::Xdp => Status::Tc,
                // An attempt can make a driver drop its link, so one that failed is not repeated.
                (_, Some(refused @ Status::TcOnly(_))) => refused.clone(),
                _ => {
                    path.hooks.ensure_xdp(link.index).map_or_else(|it| Status::TcOnly(it.to_string()), |()| Status::Xdp)
                }
            };
            if former != Some(&status) {
                report(&link.name, &status);
            }
            if !matches!(status, Status::Unused(_)) {
                let xdp = if status == Status::Xdp { xdp::abilities(link) } else { XdpAbilities::default() };
                devices.push(Device {
                    index: link.index,
                    sources: Family::ALL.map(|it| source(link, it, own[it])),
                    xdp,
                });
            }
            statuses.insert(link.index, status);
        }
        let has_changed = before.as_ref() != Some(&statuses);
        if has_changed && devices.is_empty() {
            warn!("no device that --ebpf-edge-devices names can be used, so netfilter serves everything");
        }
        if findings.attached {
            path.renew([false; 2])?;
        }
        path.set_devices(&devices)?;
        if has_changed {
            path.hooks.keep_only(&Vec::from_iter(devices.iter().map(|device| device.index)));
        }
        self.checked = Some(statuses);
        Ok(findings)
    }

    /// The devices in use, each with the earliest hook that it has.
    pub fn in_use(&self) -> impl Iterator<Item = (&str, &'static str)> {
        self.links.iter().filter_map(|link| match self.checked.as_ref()?.get(&link.index)? {
            Status::Tc | Status::TcOnly(_) => Some((&*link.name, "tc")),
            Status::Xdp => Some((&*link.name, "xdp")),
            Status::Unused(_) => None,
        })
    }
}

fn source(link: &Link, family: Family, own: Option<IpAddr>) -> Option<IpAddr> {
    own.filter(|own| link.addresses.contains(own)).or(link.addresses.iter().copied().find(|it| family.holds(*it)))
}

fn report(device: &str, status: &Status) {
    match status {
        Status::Tc => info!(device, "the edge path runs at tc"),
        Status::Xdp => info!(device, "the edge path runs at XDP"),
        Status::TcOnly(reason) => info!(device, reason, "the edge path runs at tc, and not at XDP"),
        Status::Unused(reason) => warn!(device, reason, "the edge path cannot use this device"),
    }
}
