//! glibc's defaults keep what a list or a whole write has freed, which adds to the peak of the next step.
#![allow(unsafe_code)]

/// Large buffers go back to the kernel when freed. With one arena, each thread reuses what another has freed.
/// Call it before any thread starts. It does not suit the relay, whose threads would queue for the arenas.
pub fn keep_small(arenas: u8) {
    #[cfg(target_env = "gnu")]
    for (setting, value) in [(nix::libc::M_MMAP_THRESHOLD, 64 << 10), (nix::libc::M_ARENA_MAX, arenas.into())] {
        // SAFETY: it takes no pointer, and a setting that is refused leaves the default.
        unsafe { nix::libc::mallopt(setting, value) };
    }
}
