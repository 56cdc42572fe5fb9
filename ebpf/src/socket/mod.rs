//! The socket path: cgroup hooks that send a TCP connect straight to a backend.
//!
//! It takes connects only while the process that loaded it runs. What answers `getpeername` is pinned.

mod frontends;
mod hooks;
mod layout;
mod self_test;

use std::fs::File;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixDatagram;
use std::path::Path;

use aya::maps::{MapData, PerCpuArray, RingBuf};
use aya::programs::{Program, ProgramError};
use aya::{Ebpf, EbpfLoader};
use nix::sys::statfs::{CGROUP2_SUPER_MAGIC, statfs};

pub use self::frontends::{Frontends, Offer};
use self::hooks::Hooks;
pub use self::layout::Outcome;
use crate::growing::Growing;
use crate::{Error, sys};

/// The folder of pins. Its number is the version of their layout.
pub const PINS: &str = "socket-1";

const NEEDS: &str = "network namespace cookies (5.14), and what the socket path's hooks may read and call (5.15)";

pub struct SocketPath {
    pub frontends: Frontends,
    hooks: Hooks,
    is_locked_down: bool,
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
    /// Loads the programs and tests them, but translates nothing yet.
    ///
    /// With `pin_root` in a BPF file system, `getpeername` shows what a socket dialled for as long as the pins stay.
    pub fn load(cgroup_root: &Path, pin_root: Option<&Path>) -> Result<(Self, Outcomes, Reports), Error> {
        let cookie = UnixDatagram::unbound().and_then(|socket| sys::namespace_cookie(socket.as_fd()));
        let cookie = cookie.map_err(|it| Error::during("read the network namespace's cookie")(it).or_lack_of(NEEDS))?;
        let cgroup = open_cgroup(cgroup_root)?;
        if !Path::new("/sys/kernel/btf/vmlinux").exists() {
            return Err(Error::NoBtf);
        }
        let folder = pin_root.map(|root| root.join(PINS)).filter(|folder| crate::prepare_pin_folder(folder));
        // A container seldom has the file that tells of lockdown, so the verifier is asked.
        let loaded = load_programs(cookie, folder.as_deref(), true);
        let is_locked_down = loaded.as_ref().is_err_and(Error::is_of_lockdown);
        let loaded = if is_locked_down { load_programs(cookie, folder.as_deref(), false) } else { loaded };
        let mut object = loaded.map_err(|it| it.or_lack_of(NEEDS))?;

        let mut take = |name| object.take_map(name).expect("the embedded object has it");
        let mut frontends = Frontends::new(Growing::new(take("current_pages"))?);
        let outcomes = Outcomes(take("outcomes").try_into().map_err(Error::during("open a BPF map"))?);
        let reports = Reports(take("reports").try_into().map_err(Error::during("open a BPF map"))?);
        let mut hooks = Hooks::new(object, cgroup);
        hooks.attach()?;
        self_test::run(&mut frontends)?;
        hooks.detach();
        // At once, since a release that pinned no link leaves its sockets' names unanswered. But only `attach` pins
        // them, or an agent that never comes to serve would leave them behind.
        if folder.is_some() {
            hooks.attach_lasting()?;
            hooks.folder = folder;
        }
        sys::release_free_memory();
        Ok((Self { frontends, hooks, is_locked_down }, outcomes, reports))
    }

    /// Returns whether any hook or pin was missing.
    pub fn attach(&mut self) -> Result<bool, Error> {
        if self.is_attached() { Ok(false) } else { self.hooks.attach().map(|()| true) }
    }

    /// Translates no further connect.
    pub fn detach(&mut self) {
        self.hooks.detach();
    }

    pub fn is_attached(&self) -> bool {
        self.hooks.is_attached()
    }

    /// Whether `getpeername` will show what a socket dialled after this process has ended.
    pub fn is_pinned(&self) -> bool {
        self.hooks.folder.is_some()
    }

    /// Whether the kernel lets no program read a pod's routes, so that only the node's own sockets are translated.
    pub fn is_locked_down(&self) -> bool {
        self.is_locked_down
    }
}

fn load_programs(node_cookie: u64, folder: Option<&Path>, may_read_kernel: bool) -> Result<Ebpf, Error> {
    let (may_read_kernel, mut loader) = (u32::from(may_read_kernel), EbpfLoader::new());
    loader.override_global("node_cookie", &node_cookie, true).override_global(
        "may_read_kernel",
        &may_read_kernel,
        true,
    );
    if let Some(folder) = folder {
        loader.map_pin_path(hooks::CONNECTS, folder.join(hooks::CONNECTS));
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
    Ok(object)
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
