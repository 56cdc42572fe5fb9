//! glibc's defaults keep what a list or a whole write has freed, which adds to the peak of the next step.
#![allow(unsafe_code)]

/// Large buffers go back to the kernel when freed, and each thread reuses what another has freed.
/// Call it before any thread starts. It does not suit the relay, whose threads would queue for the one arena.
pub fn keep_small() {
    #[cfg(target_env = "gnu")]
    for (setting, value) in [(nix::libc::M_MMAP_THRESHOLD, 64 << 10), (nix::libc::M_ARENA_MAX, 1)] {
        // SAFETY: it takes no pointer, and a setting that is refused leaves the default.
        unsafe { nix::libc::mallopt(setting, value) };
    }
}
