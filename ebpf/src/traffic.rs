//! For benchmarks: sends bursts of small IPv4 frames out of a veth, and times them until they come back.
//!
//! The kernel does all of it within the call that sends, a stage at a time. So the time from the last frame sent to the
//! first one back is what the other end spends on the burst, with nothing of the generator in it.

use std::net::UdpSocket;
use std::time::Duration;

use aya::maps::{Array, MapData};
use aya::programs::{ProgramError, SchedClassifier, TcAttachType, Xdp, XdpMode, tc};
use aya::{Ebpf, EbpfLoader};
use nix::net::if_::if_nametoindex;

use crate::{Error, program};

pub const BURST: u32 = 60;
pub const FRAME_LENGTH: usize = 64;
/// A frame ends with its pair's number, as a native `u64`.
pub type Frame = [u8; FRAME_LENGTH];

pub const SCRIPTED_LENGTH: usize = 80;
/// The high byte of a scripted frame's IP id. The low one is its place in the burst.
pub const SCRIPTED: u8 = 0xfa;
pub type Script = [[u8; SCRIPTED_LENGTH]; BURST as usize];

/// Ethernet's, IPv4's and UDP's.
const HEADERS: usize = 42;

/// Dropping it detaches its programs.
pub struct Traffic {
    _programs: Ebpf,
    /// A `struct burst`.
    burst: Array<MapData, [u64; 5]>,
    /// What is to be sent, and what came back.
    scripts: Array<MapData, Script>,
    frame_length: usize,
    trigger: UdpSocket,
    sent: u64,
}

impl Traffic {
    /// Each pair is a frame to send on `link`, and one with the addresses and ports that it should come back with.
    /// `feed` is both ends of a spare veth. The devices are in the calling thread's network namespace.
    pub fn attach(pairs: &[[Frame; 2]], feed: [&str; 2], link: &str) -> Result<Self, Error> {
        Self::load(pairs, [pairs.len() as u32, 0, 0], FRAME_LENGTH, feed, link)
    }

    /// The same for so many flows of one pair, of whose second frame only the destination and the UDP length count. The first has zeros
    /// in its IP id, the low half of its source address, its source port and its payload. It is sent behind `vxlan`.
    pub fn attach_flows(
        pair: [Frame; 2],
        flows: u32,
        vxlan: Option<[u8; 50]>,
        feed: [&str; 2],
        link: &str,
    ) -> Result<Self, Error> {
        let wrapper = std::array::from_fn(|at| vxlan.and_then(|it| it.get(at).copied()).unwrap_or(0));
        Self::load(&[pair, [wrapper; 2]], [1, flows, vxlan.is_some().into()], FRAME_LENGTH, feed, link)
    }

    /// For [`Self::play`].
    pub fn attach_scripted(feed: [&str; 2], link: &str) -> Result<Self, Error> {
        Self::load(&[[[0; _]; 2]], [1, 0, 0], SCRIPTED_LENGTH, feed, link)
    }

    fn load(
        pairs: &[[Frame; 2]],
        [pair_count, flow_count, is_tunnelled]: [u32; 3],
        frame_length: usize,
        feed: [&str; 2],
        link: &str,
    ) -> Result<Self, Error> {
        let trigger = UdpSocket::bind("127.0.0.1:0").map_err(Error::during("make a socket"))?;
        let address = trigger.local_addr().and_then(|address| trigger.connect(address).map(|()| address));
        let index = |name| if_nametoindex(name).map_err(Error::during("find a device"));
        let globals = [
            ("frame_length", frame_length as u32),
            ("pair_count", pair_count),
            ("flow_count", flow_count),
            ("is_tunnelled", is_tunnelled),
            ("trigger_port", address.map_err(Error::during("make a socket"))?.port().into()),
            ("feed_device", index(feed[0])?),
            ("link_device", index(link)?),
        ];
        let mut loader = EbpfLoader::new();
        globals.iter().for_each(|(name, value)| _ = loader.override_global(name, value, true));
        let bytes = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/traffic.o"));
        let loaded = loader.map_max_entries("pairs", pairs.len() as u32).load(bytes);
        let mut object = loaded.map_err(Error::during("load the traffic generator"))?;
        let [sender, receiver] = if frame_length == FRAME_LENGTH { ["generate", "absorb"] } else { ["play", "record"] };
        attach_programs(&mut object, [(sender, feed[1]), (receiver, link)])
            .map_err(Error::during("attach the traffic generator"))?;

        let mut take = |name| object.take_map(name).expect("the embedded object has it");
        let filled = Array::try_from(take("pairs")).and_then(|mut map: Array<_, [Frame; 2]>| {
            (0..).zip(pairs).try_for_each(|(index, pair)| map.set(index, pair, 0))
        });
        let burst = filled.and_then(|()| take("bursts").try_into()).map_err(Error::during("fill a BPF map"))?;
        let scripts = take("scripts").try_into().map_err(Error::during("open a BPF map"))?;
        Ok(Self { _programs: object, burst, scripts, frame_length, trigger, sent: 0 })
    }

    /// Sends the next pairs. `None` unless all came back as expected before the kernel turned to something else.
    pub fn burst(&mut self) -> Result<Option<Duration>, Error> {
        self.burst.set(0, [self.sent, 0, 0, 0, 0], 0).map_err(Error::during("write to a BPF map"))?;
        self.trigger.send(&[0; SCRIPTED_LENGTH][HEADERS..self.frame_length]).map_err(Error::during("start a burst"))?;
        self.sent += u64::from(BURST);
        let [_, sent, arrived, from, to] = self.burst.get(&0, 0).map_err(Error::during("read a BPF map"))?;
        Ok(to.checked_sub(from).filter(|_| [sent, arrived] == [BURST.into(); 2]).map(Duration::from_nanos))
    }

    /// Sends these frames as one burst, and replaces each by the first 64 bytes that came back, or else by zeros.
    pub fn play(&mut self, frames: &mut Script) -> Result<Option<Duration>, Error> {
        const PUT_OFF: Duration = Duration::from_millis(10);
        let written = self.scripts.set(0, *frames, 0).and_then(|()| self.scripts.set(1, [[0; _]; _], 0));
        let took = written.map_err(Error::during("write to a BPF map")).and_then(|()| self.burst())?;
        if took.is_none() {
            std::thread::sleep(PUT_OFF);
        }
        *frames = self.scripts.get(&1, 0).map_err(Error::during("read a BPF map"))?;
        Ok(took)
    }
}

fn attach_programs(object: &mut Ebpf, on_devices: [(&str, &str); 2]) -> Result<(), ProgramError> {
    for (name, device) in on_devices {
        let program = program::<Xdp>(object, name);
        program.load().and_then(|()| program.attach(device, XdpMode::Driver))?;
    }
    // Only a kernel without tcx needs it, and an earlier run may have added it.
    _ = tc::qdisc_add_clsact("lo");
    let program = program::<SchedClassifier>(object, "multiply");
    program.load().and_then(|()| program.attach("lo", TcAttachType::Egress)).map(drop)
}
