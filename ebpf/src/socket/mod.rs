//! The socket path: cgroup hooks that send a TCP connect straight to a backend.
//!
//! Its links are not pinned, so it ends with the process that loaded it.

mod frontends;
mod layout;
mod self_test;

use std::fs::File;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixDatagram;
use std::path::Path;

use aya::maps::{MapData, PerCpuArray, RingBuf};
use aya::programs::links::FdLink;
use aya::programs::{CgroupAttachMode, Program, ProgramError};
use aya::{Ebpf, EbpfLoader};
use nix::sys::statfs::{CGROUP2_SUPER_MAGIC, statfs};

pub use self::frontends::{Frontends, Offer};
pub use self::layout::Outcome;
use crate::growing::Growing;
use crate::{Error, sys};

/// The folder of pins. Its number is the version of their layout.
pub const PINS: &str = "socket-1";

/// Each program with the kernel's number for its hook. Connects come last, so that none is translated unobserved.
const HOOKS: [(&str, u32); 5] =
    [("getpeername4", 29), ("getpeername6", 30), ("watch_connects", 3), ("connect4", 10), ("connect6", 11)];

pub struct SocketPath {
    pub frontends: Frontends,
    object: Ebpf,
    cgroup: File,
    /// Each with its hook's number and its program's id.
    links: Vec<(FdLink, u32, u32)>,
}

/// Counts connects by what became of them.
pub struct Outcomes(PerCpuArray<MapData, u64>);

/// The fate of connects to watched frontends. The descriptor is readable when there are some.
pub struct Reports(RingBuf<MapData>);

#[derive(Clone, Copy, Debug)]
pub struct Report {
    pub frontend: SocketAddr,
    pub backend: SocketAddr,
    /// Stands for the client's network namespace.
    pub client: u64,
    pub answered: bool,
}

impl SocketPath {
    /// Loads the programs and tests them, but leaves them detached.
    ///
    /// With `pin_root` in a BPF file system, sockets keep their dialled address for the next process to report.
    pub fn load(cgroup_root: &Path, pin_root: Option<&Path>) -> Result<(Self, Outcomes, Reports), Error> {
        let cgroup = open_cgroup(cgroup_root)?;
        if !Path::new("/sys/kernel/btf/vmlinux").exists() {
            return Err(Error::NoBtf);
        }
        let cookie = UnixDatagram::unbound().and_then(|socket| sys::namespace_cookie(socket.as_fd()));
        let cookie = cookie.map_err(Error::during("read the network namespace's cookie, which needs Linux 5.14"))?;
        let mut loader = EbpfLoader::new();
        loader.override_global("node_cookie", &cookie, true);
        if let Some(folder) = pin_root.map(|root| root.join(PINS)).filter(|folder| crate::prepare_pin_folder(folder)) {
            loader.map_pin_path("connects", folder.join("connects"));
        }
        let bytes = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/socket.o"));
        let mut object = loader.load(bytes).map_err(Error::during("load the socket path"))?;
        drop(loader);
        for (_, program) in object.programs_mut() {
            let loaded = match program {
                Program::CgroupSockAddr(program) => program.load(),
                Program::SockOps(program) => program.load(),
                _ => Err(ProgramError::UnexpectedProgramType),
            };
            loaded.map_err(Error::during("load the socket path"))?;
        }

        let mut take = |name| object.take_map(name).expect("the embedded object has it");
        let frontends = Frontends::new(Growing::new(take("current_pages"))?);
        let outcomes = Outcomes(take("outcomes").try_into().map_err(Error::during("open a BPF map"))?);
        let reports = Reports(take("reports").try_into().map_err(Error::during("open a BPF map"))?);
        let mut path = Self { frontends, object, cgroup, links: Vec::new() };
        path.attach()?;
        self_test::run(&mut path.frontends)?;
        path.detach();
        sys::release_free_memory();
        Ok((path, outcomes, reports))
    }

    /// Returns whether any hook was missing.
    pub fn attach(&mut self) -> Result<bool, Error> {
        if self.is_attached() {
            return Ok(false);
        }
        self.detach();
        for (name, hook) in HOOKS {
            let program = self.object.program_mut(name).expect("the embedded object has it");
            let link = program.info().and_then(|info| Ok((link(program, &self.cgroup)?, hook, info.id())));
            self.links.push(link.map_err(Error::during("attach to the cgroup root"))?);
        }
        Ok(true)
    }

    pub fn detach(&mut self) {
        self.links.clear();
    }

    pub fn is_attached(&self) -> bool {
        let holds =
            |(_, hook, id): &_| sys::attached_programs(self.cgroup.as_fd(), *hook).is_ok_and(|it| it.contains(id));
        self.links.len() == HOOKS.len() && self.links.iter().all(holds)
    }
}

fn link(program: &mut Program, cgroup: &File) -> Result<FdLink, ProgramError> {
    // A link always shares its hook with others, and the kernel wants no flag to say so.
    let mode = CgroupAttachMode::Single;
    let link = match program {
        Program::CgroupSockAddr(it) => it.attach(cgroup, mode).and_then(|id| it.take_link(id))?.try_into(),
        Program::SockOps(it) => it.attach(cgroup, mode).and_then(|id| it.take_link(id))?.try_into(),
        _ => return Err(ProgramError::UnexpectedProgramType),
    };
    link.map_err(|_| ProgramError::NotAttached)
}

/// Fails unless `root` is a cgroup v2 mount that can hold pods.
pub fn open_cgroup(root: &Path) -> Result<File, Error> {
    if !statfs(root).is_ok_and(|it| it.filesystem_type() == CGROUP2_SUPER_MAGIC) {
        return Err(Error::NotCgroup(root.into()));
    }
    // In a container's own cgroup the self-test would pass, and no other program would be served.
    if !root.read_dir().is_ok_and(|entries| entries.flatten().any(|entry| entry.path().is_dir())) {
        return Err(Error::PrivateCgroup(root.into()));
    }
    File::open(root).map_err(Error::during("open the cgroup root"))
}

impl Outcomes {
    pub fn count(&self, outcome: Outcome) -> u64 {
        let all: u64 = self.0.get(&(outcome as u32), 0).map_or(0, |counts| counts.iter().sum());
        // The self-test's connect is not the operator's.
        all.saturating_sub((outcome == Outcome::Translated).into())
    }
}

impl Iterator for Reports {
    type Item = Report;

    fn next(&mut self) -> Option<Report> {
        let it: layout::Connect = sys::from_bytes(&self.0.next()?)?;
        Some(Report {
            frontend: it.frontend.into(),
            backend: it.backend.into(),
            client: it.client,
            answered: it.answered != 0,
        })
    }
}

impl AsFd for Reports {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
