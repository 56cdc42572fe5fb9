//! Fairlead's BPF programs, embedded, and their typed loaders. Nothing here knows Kubernetes.

mod charge;
pub mod edge;
mod endpoint;
mod growing;
pub mod socket;
mod sys;
pub mod traffic;

use std::error::Error as Cause;
use std::io;
use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action}: {}{}", describe(&**source), cure(&**source))]
    Kernel { action: &'static str, source: Box<dyn Cause + Send + Sync> },
    #[error("this kernel has no BTF at /sys/kernel/btf/vmlinux; use one built with CONFIG_DEBUG_INFO_BTF")]
    NoBtf,
    #[error("{0:?} is not a cgroup v2 mount; mount the host's cgroup root there, or give its place")]
    NotCgroup(PathBuf),
    #[error("the cgroup at {0:?} has none below it, so it holds no pod; mount the host's cgroup root there")]
    PrivateCgroup(PathBuf),
    #[error("{0:?} is not in a BPF file system, so flows would end with the process; mount the host's /sys/fs/bpf")]
    NotBpfFs(PathBuf),
    #[error("the self-test failed: {0}")]
    SelfTest(String),
}

impl Error {
    fn during<E: Cause + Send + Sync + 'static>(action: &'static str) -> impl FnOnce(E) -> Self {
        move |source| Self::Kernel { action, source: Box::new(source) }
    }
}

fn causes<'a>(error: &'a (dyn Cause + 'static)) -> impl Iterator<Item = &'a (dyn Cause + 'static)> {
    std::iter::successors(Some(error), |it| (*it).source())
}

fn describe(error: &(dyn Cause + 'static)) -> String {
    // Of a verifier's log, only the end says what it refused.
    let tail = |text: String| text[text.floor_char_boundary(text.len().saturating_sub(600))..].replace('\n', " ");
    causes(error).map(|it| tail(it.to_string())).collect::<Vec<_>>().join(": ")
}

fn cure(error: &(dyn Cause + 'static)) -> &'static str {
    match causes(error).find_map(|it| it.downcast_ref::<io::Error>()).map(io::Error::kind) {
        Some(io::ErrorKind::PermissionDenied) => "; run with CAP_SYS_ADMIN and CAP_NET_ADMIN",
        Some(io::ErrorKind::InvalidInput | io::ErrorKind::Unsupported) => {
            "; this needs Linux 5.15 or later (5.18 for XDP, and for the edge path on arm64) with CONFIG_CGROUP_BPF, \
             not in confidentiality lockdown"
        }
        _ => "",
    }
}

/// A program of an embedded object, whose names and types are fixed.
fn program<'a, P>(object: &'a mut aya::Ebpf, name: &str) -> &'a mut P
where
    &'a mut P: TryFrom<&'a mut aya::programs::Program>,
{
    object.program_mut(name).and_then(|it| it.try_into().ok()).expect("the embedded object has it")
}

/// Makes `folder` if its place is in a BPF file system, and returns whether it is.
pub fn prepare_pin_folder(folder: &Path) -> bool {
    use nix::sys::statfs::{BPF_FS_MAGIC, statfs};
    let nearest = folder.ancestors().find_map(|path| statfs(path).ok());
    nearest.is_some_and(|it| it.filesystem_type() == BPF_FS_MAGIC) && std::fs::create_dir_all(folder).is_ok()
}

/// Removes a folder of pins, and returns whether there was one. Outside a BPF file system it removes nothing.
pub fn remove_pins(folder: &Path) -> io::Result<bool> {
    use nix::sys::statfs::{BPF_FS_MAGIC, statfs};
    let is_there = statfs(folder).is_ok_and(|it| it.filesystem_type() == BPF_FS_MAGIC);
    if is_there {
        edge::remove(folder)?;
        std::fs::remove_dir_all(folder)?;
    }
    Ok(is_there)
}
