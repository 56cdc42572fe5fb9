//! Attaches the socket path's programs to the cgroup root, and pins those that must outlive the process.

use std::collections::HashMap;
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use aya::Ebpf;
use aya::pin::PinError;
use aya::programs::links::FdLink;
use aya::programs::{CgroupAttachMode, Program, ProgramError};

use crate::{Error, sys};

/// A program's name, and the kernel's number for its hook.
type Hook = (&'static str, u32);

/// These only tell a translated socket what it dialled, so they can stay when the process is gone.
const LASTING: [Hook; 2] = [("getpeername4", 29), ("getpeername6", 30)];
/// Connects come last, so that none is translated unobserved.
const PASSING: [Hook; 3] = [("watch_connects", 3), ("connect4", 10), ("connect6", 11)];
/// The map of what each translated socket dialled.
pub const CONNECTS: &str = "connects";

pub struct Hooks {
    object: Ebpf,
    cgroup: File,
    /// Each with its program's id.
    links: HashMap<Hook, (FdLink, u32)>,
    /// `None` while nothing is to be pinned.
    pub folder: Option<PathBuf>,
}

impl Hooks {
    pub fn new(object: Ebpf, cgroup: File) -> Self {
        Self { object, cgroup, links: HashMap::new(), folder: None }
    }

    pub fn attach(&mut self) -> Result<(), Error> {
        self.attach_lasting()?;
        PASSING.into_iter().try_for_each(|hook| self.ensure(hook))
    }

    /// An earlier process's programs go only once these are attached, so no call falls between the two.
    pub fn attach_lasting(&mut self) -> Result<(), Error> {
        LASTING.into_iter().try_for_each(|hook| self.ensure(hook))?;
        let Some(folder) = &self.folder else { return Ok(()) };
        std::fs::create_dir_all(folder).map_err(Error::during("make the folder of pins"))?;
        let connects = self.object.map(CONNECTS).expect("the embedded object has it");
        replace_pin(&folder.join(CONNECTS), |path| connects.pin(path))?;
        for hook in LASTING {
            let (link, program) = self.links.remove(&hook).expect("it was just attached");
            let pinned = replace_pin(&folder.join(hook.0), |path| link.pin(path))?;
            self.links.insert(hook, (pinned.into(), program));
        }
        Ok(())
    }

    /// What is pinned stays attached.
    pub fn detach(&mut self) {
        self.links.clear();
    }

    pub fn is_attached(&self) -> bool {
        let pins = LASTING.iter().map(|hook| hook.0).chain([CONNECTS]);
        LASTING.into_iter().chain(PASSING).all(|hook| self.holds(hook))
            && self.folder.as_ref().is_none_or(|folder| pins.into_iter().all(|name| folder.join(name).exists()))
    }

    fn holds(&self, hook: Hook) -> bool {
        let attached = || sys::attached_programs(self.cgroup.as_fd(), hook.1).unwrap_or_default();
        self.links.get(&hook).is_some_and(|(_, program)| attached().contains(program))
    }

    fn ensure(&mut self, hook: Hook) -> Result<(), Error> {
        if !self.holds(hook) {
            let program = self.object.program_mut(hook.0).expect("the embedded object has it");
            let link = program.info().and_then(|info| Ok((link(program, &self.cgroup)?, info.id())));
            self.links.insert(hook, link.map_err(Error::during("attach to the cgroup root"))?);
        }
        Ok(())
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

/// In one step, so that a crash leaves the old pin or the new one.
fn replace_pin<T>(path: &Path, pin: impl FnOnce(&Path) -> Result<T, PinError>) -> Result<T, Error> {
    // Two processes may start at once. A BPF file system allows no dot in a name.
    let draft = path.with_file_name(format!("draft-{}", RandomState::new().hash_one(path)));
    let pinned = pin(&draft).map_err(Error::during("pin the socket path"))?;
    let renamed = std::fs::rename(&draft, path).inspect_err(|_| _ = std::fs::remove_file(&draft));
    renamed.map(|()| pinned).map_err(Error::during("pin the socket path"))
}
