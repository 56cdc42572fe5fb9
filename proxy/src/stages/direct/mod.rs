//! Direct return's part beside the rules: the tunnel's devices, the probes of other nodes, and the flows that end here.

mod devices;
mod flows;
mod keeper;
mod peers;
mod probe;
mod reach;

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::sync::mpsc::Sender;

use model::{Change, Family, FrontendKey, Observation, PerFamily, PortId, ServicePort, Table, Tunnel, Update};
use parking_lot::Mutex;
use tokio::sync::Notify;

pub use self::devices::{Error as DeviceError, remove};
use self::flows::{Cue, Reaper};
use self::keeper::Keeper;
use super::nftables::Kernel;
use super::{Error, Stage};
use crate::history::History;
use crate::inbox::Sink;
use crate::metrics::Metrics;
use crate::node;

/// What the rules have in force.
#[derive(Clone, Default)]
struct Written {
    /// `None` until the family's rules, which guard the tunnel, are in place.
    tunnels: PerFamily<Option<Option<Tunnel>>>,
    ports: BTreeMap<(Family, PortId), Arc<ServicePort>>,
    other_nodes: PerFamily<usize>,
}

/// Shared by both families.
#[derive(Clone)]
pub struct DirectReturn {
    written: Arc<Mutex<Written>>,
    keeper: Arc<Notify>,
    reaper: Sender<Cue>,
}

impl DirectReturn {
    /// Its threads do nothing until the rules have been written.
    pub fn start(sink: Sink, metrics: Arc<Metrics>, history: Arc<History>) -> Result<Self, Error> {
        let (reaper, cues) = std::sync::mpsc::channel();
        let stage = Self { written: Arc::default(), keeper: Arc::default(), reaper };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Error::Thread)?;
        let keeper = {
            let _context = runtime.enter();
            let netlink = devices::connect().map_err(|error| Error::System("open a netlink socket", error))?;
            Keeper::new(netlink, Kernel::open()?, sink.clone(), metrics, history)
        };
        let (written, changed) = (stage.written.clone(), stage.keeper.clone());
        let thread = |name: &str| std::thread::Builder::new().name(name.into());
        thread("tunnel").spawn(move || runtime.block_on(keeper.run(&written, &changed))).map_err(Error::Thread)?;
        let reaper = Reaper::new(stage.written.clone(), conntrack::Table::open()?, sink);
        thread("direct-flows").spawn(move || reaper.run(&cues)).map_err(Error::Thread)?;
        Ok(stage)
    }

    fn note(&self, table: &Table, is_complete: bool, changes: &[Change]) {
        let (family, mut written) = (table.host.family, self.written.lock());
        let tunnel = Some(table.host.tunnel);
        let mut has_changed = std::mem::replace(&mut written.tunnels[family], tunnel) != tunnel || is_complete;
        written.other_nodes[family] = table.nodes.len();
        if is_complete {
            written.ports.retain(|(of, _), _| *of != family);
        }
        let is_direct = |port: &&Arc<ServicePort>| port.direct.is_some();
        for Change { id, old, new } in changes.iter().filter(|it| it.old.iter().chain(&it.new).any(|it| is_direct(&it)))
        {
            written.ports.remove(&(family, id.clone()));
            written.ports.extend(new.iter().filter(is_direct).map(|port| ((family, id.clone()), port.clone())));
            _ = Cue::of(old.as_deref(), new.as_deref()).map(|cue| self.reaper.send(cue));
            has_changed = true;
        }
        if has_changed {
            self.keeper.notify_one();
        }
    }
}

impl Stage for DirectReturn {
    fn write(&mut self, table: &Table, changes: &[Change]) -> Result<(), Error> {
        self.note(table, false, changes);
        Ok(())
    }

    fn rewrite(&mut self, table: &Table, _: &[FrontendKey]) -> Result<(), Error> {
        let direct = table.ports().filter(|port| port.direct.is_some());
        self.note(table, true, &Vec::from_iter(direct.cloned().map(Change::addition)));
        Ok(())
    }
}

/// What an earlier run has left in force. The model must have it before the first write.
pub async fn inheritance() -> Result<Vec<Update>, DeviceError> {
    let netlink = devices::connect()?;
    let read = |mut kernel: Kernel| {
        HashSet::from_iter(node::families().into_iter().flat_map(|it| kernel.direct_frontends(it)))
    };
    let frontends = crate::off_thread(move || Kernel::open().map(read).unwrap_or_default()).await;
    let inherited = Observation::Inherited { frontends, peers: peers::addresses(&netlink).await? };
    let uplink = devices::inherited_uplink(&netlink).await?.map(Observation::Uplink);
    Ok([inherited].into_iter().chain(uplink).map(Update::Observed).collect())
}
