//! The edge path: tc and XDP programs that translate and forward flows between devices, past the network stack.
//!
//! Its flows and links are pinned, so they outlive the process. It takes new flows only under a lease.

mod direct;
mod flows;
mod frontends;
mod hooks;
mod layout;

use std::collections::HashSet;
use std::io;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use aya::maps::{Array, HashMap, Map, MapData, MapError, PerCpuArray};
use aya::programs::{ProgramError, SchedClassifier, Xdp};
use aya::{Ebpf, EbpfLoader};
use nix::sys::statfs::{BPF_FS_MAGIC, statfs};
use nix::time::{ClockId, clock_gettime};

pub use self::direct::{Steering, Steerings, Vxlan};
pub use self::flows::{Entry, Flows, Kind, Phase, each_pinned_flow};
pub use self::frontends::{Frontends, Offer};
pub use self::hooks::{Hook, Hooks};
pub use self::layout::{DIRECT_OUTCOMES, Door, Draw, FLOW_OUTCOMES, PACKET_OUTCOMES};
use crate::endpoint::mapped;
use crate::growing::Growing;
use crate::{Error, program};

/// The folder of pins. Its number is the version of their layout.
pub const PINS: &str = "edge-1";
const RETIRE_PROGRAM: &str = "fairlead_retire";
const NEEDS: &str =
    "what the edge path's programs use: atomic operations, and pointers as arguments of functions (5.12)";
const PINNED_MAPS: [&str; 3] = ["flows", "passed", "fragments"];

/// For how long after a renewal new flows are taken.
const LEASE: Duration = Duration::from_secs(1);
/// For how long after a renewal UDP flows go on, which nobody would move off a dead backend. It spans a restart.
const UDP_GRACE: Duration = Duration::from_secs(15);

/// The source ports of translated flows, both ends included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ports {
    pub first: u16,
    pub last: u16,
}

impl Ports {
    /// A backend may trust a source port below this one.
    pub const LOWEST: u16 = 1024;

    pub fn contains(self, port: u16) -> bool {
        (self.first..=self.last).contains(&port)
    }

    /// The ends of the longer run of unprivileged ports, below or above these.
    pub fn largest_rest(self) -> (u16, u16) {
        let is_below = self.first.saturating_sub(Self::LOWEST) >= u16::MAX - self.last;
        if is_below { (Self::LOWEST, self.first - 1) } else { (self.last + 1, u16::MAX) }
    }
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub ports: Ports,
    pub hook: Hook,
    pub max_flows: u32,
    pub pin_root: PathBuf,
}

/// A device on which flows may begin, and by which they may leave.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Device {
    pub index: u32,
    /// For IPv4 and IPv6, the source of flows that leave by it.
    pub sources: [Option<IpAddr>; 2],
    pub xdp: XdpAbilities,
}

/// What XDP can do on a device. A frame that it sends where it cannot is lost, so each must be known for sure.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct XdpAbilities {
    /// Send a frame back out of the device.
    pub turns: bool,
    /// Send a frame to another device.
    pub redirects: bool,
    /// Take a frame from another device.
    pub receives: bool,
}

pub struct EdgePath {
    pub frontends: Frontends,
    pub flows: Flows,
    pub hooks: Hooks,
    /// The programs heed them only if they were loaded with direct return.
    pub steerings: Steerings,
    devices: HashMap<MapData, u32, layout::Device>,
    helped: Growing<Door, u8>,
    /// What has been written to that.
    helped_doors: HashSet<Door>,
    lease: Array<MapData, layout::Lease>,
    counters: PerCpuArray<MapData, u64>,
}

/// Fails unless the programs load and could be pinned. It leaves nothing behind.
pub fn check(settings: &Settings) -> Result<(), Error> {
    check_with(settings, false)
}

/// The same, with or without direct return.
pub fn check_with(settings: &Settings, direct_return: bool) -> Result<(), Error> {
    let nearest = settings.pin_root.ancestors().find_map(|path| statfs(path).ok());
    if !nearest.is_some_and(|it| it.filesystem_type() == BPF_FS_MAGIC) {
        return Err(Error::NotBpfFs(settings.pin_root.clone()));
    }
    EdgePath::load(&Settings { max_flows: 1, ..settings.clone() }, false, direct_return)
        .map(drop)
        .map_err(|it| it.or_lack_of(NEEDS))
}

/// Detaches the programs of any layout, and forgets their flows.
pub fn remove(pin_root: &Path) -> io::Result<()> {
    remove_layouts(pin_root, None)
}

fn remove_layouts(pin_root: &Path, except: Option<&str>) -> io::Result<()> {
    let is_ours = statfs(pin_root).is_ok_and(|it| it.filesystem_type() == BPF_FS_MAGIC);
    for folder in pin_root.read_dir().into_iter().flatten().flatten().filter(|_| is_ours) {
        if folder.file_name().to_str().is_some_and(|name| name.starts_with("edge-") && Some(name) != except) {
            hooks::remove_filters(&[]);
            std::fs::remove_dir_all(folder.path())?;
        }
    }
    Ok(())
}

impl EdgePath {
    /// Takes over the flows that an earlier process has pinned, and leaves its programs attached for now.
    pub fn open(settings: &Settings) -> Result<Self, Error> {
        Self::open_with(settings, false)
    }

    /// The same, with or without direct return.
    pub fn open_with(settings: &Settings, direct_return: bool) -> Result<Self, Error> {
        if !crate::prepare_pin_folder(&settings.pin_root.join(PINS)) {
            return Err(Error::NotBpfFs(settings.pin_root.clone()));
        }
        remove_layouts(&settings.pin_root, Some(PINS)).map_err(Error::during("remove another version's pins"))?;
        Self::load(settings, true, direct_return)
    }

    fn load(settings: &Settings, pins: bool, direct_return: bool) -> Result<Self, Error> {
        let (folder, Ports { first, last }) = (settings.pin_root.join(PINS), settings.ports);
        let (first_port, port_count) = (u32::from(first), u32::from(last - first) + 1);
        let mut loader = EbpfLoader::new();
        // These programs read no kernel structure.
        loader.btf(None).map_max_entries("flows", settings.max_flows * 2);
        loader.override_global("first_port", &first_port, true).override_global("port_count", &port_count, true);
        if direct_return {
            loader.override_global("has_direct_return", &1u32, true);
            loader.map_max_entries("steerings", direct::MAX_FRONTENDS).map_max_entries("peers", direct::MAX_PEERS);
            loader.map_max_entries("shortcuts", direct::SHORTCUTS);
        }
        for name in PINNED_MAPS.into_iter().filter(|_| pins) {
            loader.map_pin_path(name, folder.join(name));
        }
        let bytes = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/edge.o"));
        let mut object = loader.load(bytes).map_err(Error::during("load the edge path"))?;
        let retire = load_programs(&mut object, settings.hook).map_err(Error::during("load the edge path"))?;

        let mut take = |name| object.take_map(name).expect("the embedded object has it");
        let (frontends, slots) = (Growing::new(take("frontends"))?, Growing::new(take("slots"))?);
        let mut path = Self {
            frontends: Frontends::new(frontends, slots, typed(take("sources"))?),
            flows: Flows { flows: typed(take("flows"))?, passed: typed(take("passed"))?, retire },
            steerings: Steerings::new(typed(take("steerings"))?, typed(take("shortcuts"))?, typed(take("peers"))?),
            devices: typed(take("devices"))?,
            helped: Growing::new(take("helped"))?,
            helped_doors: HashSet::new(),
            lease: typed(take("lease"))?,
            counters: typed(take("counters"))?,
            hooks: Hooks::new(object, settings.hook, folder),
        };
        path.renew([false; 2])?;
        Ok(path)
    }

    /// Keeps UDP flows going, and takes new IPv4 and IPv6 flows for a moment longer or stops doing so.
    pub fn renew(&mut self, takes_new_flows: [bool; 2]) -> Result<(), Error> {
        let until = |span: Duration| now() + span.as_nanos() as u64;
        let new_flows = takes_new_flows.map(|takes| if takes { until(LEASE) } else { 0 });
        let lease = layout::Lease { new_flows, udp_flows: until(UDP_GRACE) };
        self.lease.set(0, lease, 0).map_err(Error::during("renew the edge path's lease"))
    }

    /// Writes only what differs.
    pub fn set_devices(&mut self, devices: &[Device]) -> Result<(), Error> {
        let is_gone = |index: &u32| devices.iter().all(|device| device.index != *index);
        for index in Vec::from_iter(self.devices.keys().flatten().filter(is_gone)) {
            _ = self.devices.remove(&index);
        }
        for Device { index, sources, xdp } in devices {
            let xdp = u32::from(xdp.turns) | u32::from(xdp.redirects) << 1 | u32::from(xdp.receives) << 2;
            let device = layout::Device { sources: sources.map(|it| it.map_or([0; 16], mapped)), xdp };
            if self.devices.get(index, 0).ok() != Some(device) {
                self.devices.insert(index, device, 0).map_err(Error::during("write to a BPF map"))?;
            }
        }
        Ok(())
    }

    /// Leaves the new flows of exactly these frontends to the kernel, as they may need a conntrack helper.
    pub fn set_helped(&mut self, doors: &HashSet<Door>) -> Result<(), Error> {
        for door in Vec::from_iter(doors.difference(&self.helped_doors).copied()) {
            self.helped.insert(&door, &0)?;
            self.helped_doors.insert(door);
        }
        self.helped_doors.extract_if(|door| !doors.contains(door)).for_each(|door| self.helped.remove(&door));
        Ok(())
    }

    pub fn is_helped(&self, door: Door) -> bool {
        self.helped_doors.contains(&door)
    }

    /// The values for [`FLOW_OUTCOMES`], and then for [`PACKET_OUTCOMES`] and [`DIRECT_OUTCOMES`].
    pub fn counters(&self) -> Vec<u64> {
        self.counters.iter().map(|values| values.map_or(0, |values| values.iter().sum())).collect()
    }
}

/// Loads the programs that `hook` needs, and returns a handle of its own on the one that retires flows.
fn load_programs(object: &mut Ebpf, hook: Hook) -> Result<SchedClassifier, ProgramError> {
    program::<SchedClassifier>(object, hooks::TC_PROGRAM).load()?;
    if hook == Hook::Xdp {
        program::<Xdp>(object, hooks::XDP_PROGRAM).load()?;
    }
    let retire = program::<SchedClassifier>(object, RETIRE_PROGRAM);
    retire.load()?;
    SchedClassifier::from_program_info(retire.info()?, RETIRE_PROGRAM.into())
}

fn typed<T: TryFrom<Map, Error = MapError>>(map: Map) -> Result<T, Error> {
    map.try_into().map_err(Error::during("open a BPF map"))
}

/// The programs' clock, in nanoseconds.
fn now() -> u64 {
    clock_gettime(ClockId::CLOCK_MONOTONIC_COARSE).map_or(0, |time| Duration::from(time).as_nanos() as u64)
}
