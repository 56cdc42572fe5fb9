//! Taking a node over from kube-proxy or from another mode, `--cleanup` and `--uninstall`.

mod iptables;
mod ipvs;
pub mod kube_proxy;
mod latecomer;
mod lookout;
mod sentry;
mod take_over;
mod uninstall;

use std::io;

use model::Family;
use tracing::{info, warn};

use self::iptables::Removed;
pub use self::ipvs::has_ipvs;
pub use self::sentry::Sentry;
pub use self::take_over::TakeOver;
pub use self::uninstall::uninstall;
use crate::config::Config;
use crate::node;
use crate::node::lock::WriterLock;
use crate::stages;
use crate::stages::iptables::{Commands, LOOPBACK_GUARD, ROUTE_LOCALNET, Table, Variant};
use crate::stages::nftables::Kernel;
use crate::stages::survey::Surveyor;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Iptables(#[from] stages::iptables::Error),
    #[error(transparent)]
    Nftables(#[from] stages::nftables::Error),
    #[error(transparent)]
    Netlink(#[from] nfnetlink::Error),
    #[error(transparent)]
    Tunnel(#[from] stages::direct::DeviceError),
    #[error("cannot remove the link kube-ipvs0: {0}")]
    Link(String),
    #[error("cannot clean up: {0}")]
    System(#[from] io::Error),
    #[error("Fairlead is running on this node, and would put its rules back; stop it first")]
    Running,
}

/// Whose leftovers go.
#[derive(Clone, Copy, Debug)]
struct Owners {
    kube_proxy: bool,
    fairlead: bool,
    /// The chain that both have, and that the portmap plugin may come to need.
    portmap: bool,
}

/// `--cleanup`. Beside a running kube-proxy, as after a roll-back, only Fairlead's own leftovers go.
pub async fn clean_up(config: &Config) -> Result<(), Error> {
    let _lock = WriterLock::try_take()?.ok_or(Error::Running)?;
    let kube_proxy_too = !kube_proxy::is_running(config).await;
    if !kube_proxy_too {
        info!("kube-proxy is running, so its rules stay");
    }
    remove_leftovers(config, kube_proxy_too).await
}

async fn remove_leftovers(config: &Config, kube_proxy_too: bool) -> Result<(), Error> {
    // Without privilege nothing could be seen, and that must not pass for a clean node.
    crate::off_thread(|| conntrack::Table::open()?.for_each(&conntrack::Filter::default(), |_| {})).await?;
    if let Some(loss) = keep_edge_flows(config).await {
        warn!("{loss}");
    }
    ebpf::remove_pins(&config.ebpf.pin_dir)?;
    stages::direct::remove().await?;
    if kube_proxy_too {
        ipvs::remove_servers().await?;
    }
    for family in Family::ALL {
        if let Some(variant) = remove_rules(family, kube_proxy_too, None).await?.1.served_localhost
            && is_route_localnet_on(family)
        {
            close_loopback(variant).await?;
        }
    }
    if kube_proxy_too {
        crate::off_thread(ipvs::remove_sets).await;
    }
    Ok(())
}

/// Call before the edge path is removed. Returns what is lost with it, if anything is.
async fn keep_edge_flows(config: &Config) -> Option<String> {
    let pins = config.ebpf.pin_dir.clone();
    let error = crate::off_thread(move || stages::edge::hand_flows_to_conntrack(&pins)).await.err()?;
    Some(format!("open connections end with the edge path that carried them: {error}"))
}

/// Where kube-proxy's rules are, and Fairlead's.
pub async fn find_rules() -> [Vec<Surveyor>; 2] {
    let mut found = [Vec::new(), Vec::new()];
    for (index, kube_proxy) in [true, false].into_iter().enumerate() {
        for (place, family) in Surveyor::ALL.into_iter().flat_map(|place| Family::ALL.map(|family| (place, family))) {
            let owners = Owners { kube_proxy, fairlead: !kube_proxy, portmap: false };
            let is_there = match place {
                Surveyor::Iptables(variant) => {
                    iptables::may_hold(Commands { family, variant }, Table::Nat, owners).await
                }
                Surveyor::Nftables => Kernel::open()
                    .and_then(
                        |mut it| if kube_proxy { it.has_kube_proxy_rules(family) } else { it.has_own_table(family) },
                    )
                    .unwrap_or(false),
            };
            found[index].extend(is_there.then_some(place));
        }
        found[index].dedup();
    }
    found
}

/// Removes all but the rules `in_use`. Returns whether an nftables table went, and what went from iptables.
async fn remove_rules(family: Family, kube_proxy: bool, in_use: Option<Surveyor>) -> Result<(bool, Removed), Error> {
    let uses_tables = in_use == Some(Surveyor::Nftables);
    let tables = crate::off_thread(move || {
        let mut kernel = Kernel::open()?;
        // A kernel without nftables has no tables.
        if kernel.has_own_table(family).is_err() {
            return Ok::<_, Error>(false);
        }
        let theirs = kube_proxy && kernel.remove_kube_proxy_rules(family)?;
        Ok((!uses_tables && kernel.remove_own_table(family)?) || theirs)
    });
    let (had_tables, mut removed) = (tables.await?, Removed::default());
    for variant in Variant::ALL {
        let owners = Owners {
            kube_proxy,
            fairlead: in_use != Some(Surveyor::Iptables(variant)),
            portmap: kube_proxy && in_use.is_none(),
        };
        iptables::remove(Commands { family, variant }, owners, &mut removed).await?;
    }
    Ok((had_tables, removed))
}

fn is_route_localnet_on(family: Family) -> bool {
    family == Family::V4 && node::sysctl(ROUTE_LOCALNET).is_ok_and(|value| value != "0")
}

/// With its guard rule gone, `route_localnet` would open loopback to the neighbours, unless the kubelet's is there.
async fn close_loopback(variant: Variant) -> Result<(), Error> {
    let commands = |variant| Commands { family: Family::V4, variant };
    for variant in Variant::ALL {
        if commands(variant).has_chain("filter", "KUBE-FIREWALL").await {
            return Ok(());
        }
    }
    // An unprivileged container cannot write the setting, so it leaves the guard that kube-proxy would.
    if node::set_sysctl(ROUTE_LOCALNET, "0").is_err() {
        let script = format!(
            "*filter\n:KUBE-FIREWALL - [0:0]\n-A KUBE-FIREWALL {LOOPBACK_GUARD}\n-I INPUT -j KUBE-FIREWALL\nCOMMIT\n"
        );
        commands(variant).restore(&script).await?;
    }
    Ok(())
}
