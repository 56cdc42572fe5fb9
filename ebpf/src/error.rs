//! Why a program could not be used, and what would cure it.

use std::error::Error as Cause;
use std::io;
use std::path::PathBuf;

use nix::libc::{EACCES, EINVAL, ENOSYS, EOPNOTSUPP, EPERM};

/// The oldest Linux on which the programs are meant to load.
const FLOOR: (u32, u32) = (5, 15);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action}: {}{}", describe(&**source), cure(&**source))]
    Kernel { action: &'static str, source: Box<dyn Cause + Send + Sync> },
    #[error("Linux {release} lacks {lacks}; use Linux 5.15 or later, or another mode (cannot {action}: {refusal})")]
    OldKernel { release: String, lacks: &'static str, action: &'static str, refusal: String },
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
    pub(crate) fn during<E: Cause + Send + Sync + 'static>(action: &'static str) -> impl FnOnce(E) -> Self {
        move |source| Self::Kernel { action, source: Box::new(source) }
    }

    /// A version alone refuses nothing, as distributions carry features back. It only explains a refusal.
    pub(crate) fn or_lack_of(self, lacks: &'static str) -> Self {
        let name = nix::sys::utsname::uname();
        self.on_release(&name.map(|it| it.release().to_string_lossy().into_owned()).unwrap_or_default(), lacks)
    }

    fn on_release(self, release: &str, lacks: &'static str) -> Self {
        let mut numbers = release.split(|it: char| !it.is_ascii_digit()).map(|it| it.parse().ok());
        let version = numbers.next().flatten().zip(numbers.next().flatten());
        match self {
            Self::Kernel { action, source } if version.is_some_and(|it| it < FLOOR) => {
                let refusal = causes(&*source).last().map(ToString::to_string).unwrap_or_default();
                Self::OldKernel { release: release.into(), lacks, action, refusal }
            }
            other => other,
        }
    }

    /// Whether the verifier refused the helper that `lockdown=confidentiality` withholds.
    pub(crate) fn is_of_lockdown(&self) -> bool {
        // Where aya finds that helper missing, it calls the older `bpf_probe_read` in its place.
        let refusals = ["unknown func bpf_probe_read", "cannot use helper bpf_probe_read"];
        let Self::Kernel { source, .. } = self else { return false };
        causes(&**source).map(ToString::to_string).any(|text| refusals.iter().any(|it| text.contains(it)))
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
    match causes(error).find_map(|it| it.downcast_ref::<io::Error>()).and_then(io::Error::raw_os_error) {
        Some(EPERM) => "; run with CAP_SYS_ADMIN and CAP_NET_ADMIN, in the host's user namespace",
        // A verifier gives this too, whatever the capabilities.
        Some(EACCES) => "; the kernel's verifier, a security module or a file's mode refuses it",
        Some(EINVAL | ENOSYS | EOPNOTSUPP) => {
            "; this needs Linux 5.15 or later (5.18 for XDP, and for the edge path on arm64) with CONFIG_CGROUP_BPF"
        }
        _ => "",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_old_kernel_is_blamed_for_its_age() {
        let message = |release| {
            Error::during("load")(io::Error::from_raw_os_error(EPERM)).on_release(release, "cookies").to_string()
        };
        let old = message("5.10.0-32-cloud-amd64");
        assert!(old.starts_with("Linux 5.10.0-32-cloud-amd64 lacks cookies;") && !old.contains("CAP_"), "{old}");
        for release in ["5.15.0-1", "6.1.0", ""] {
            assert!(message(release).contains("CAP_SYS_ADMIN"), "{release}");
        }
    }
}
