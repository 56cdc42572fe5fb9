//! Fairlead's BPF programs, embedded, and their typed loaders. Nothing here knows Kubernetes.

mod charge;
pub mod edge;
mod endpoint;
mod error;
mod growing;
pub mod socket;
mod sys;
pub mod traffic;

use std::io;
use std::path::Path;

pub use self::error::Error;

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
