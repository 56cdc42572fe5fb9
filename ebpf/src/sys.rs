//! What aya and nix have no safe call for.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use aya::maps::lpm_trie::Key;
use aya::maps::{HashMap, IterableMap, LpmTrie, MapData};
use nix::libc;

/// Lets a struct be a map's key or value. It must be `repr(C)`, and all integers with no padding between them.
macro_rules! plain_data {
    ($($name:ty),*) => {$(
        #[allow(unsafe_code)]
        // SAFETY: every byte is initialised and every bit pattern is valid, as the size assertion beside it shows.
        unsafe impl aya::Pod for $name {}
    )*};
}
pub(crate) use plain_data;

pub fn from_bytes<T: aya::Pod>(bytes: &[u8]) -> Option<T> {
    // SAFETY: the length is checked, and any bytes make a valid `Pod`.
    (bytes.len() == size_of::<T>()).then(|| unsafe { bytes.as_ptr().cast::<T>().read_unaligned() })
}

pub fn bytes_of<T: aya::Pod>(value: &T) -> &[u8] {
    // SAFETY: every byte of a `Pod` is initialised, and the slice borrows the value.
    unsafe { std::slice::from_raw_parts((&raw const *value).cast(), size_of::<T>()) }
}

/// The key that follows `after`, or else the first.
pub fn next_key<K: aya::Pod, V: aya::Pod>(map: &LpmTrie<MapData, K, V>, after: Option<&Key<K>>) -> Option<Key<K>> {
    const MAP_GET_NEXT_KEY: libc::c_long = 4;
    let (descriptor, mut next) = (map.map().fd().as_fd().as_raw_fd() as u32, vec![0u8; size_of::<Key<K>>()]);
    // The descriptor is the first half of its word.
    let first = u64::from_ne_bytes(std::array::from_fn(|at| descriptor.to_ne_bytes().get(at).copied().unwrap_or(0)));
    let request = [first, after.map_or(0, |key| &raw const *key as u64), next.as_mut_ptr() as u64];
    // SAFETY: the kernel reads one key and writes one, whose size aya has checked for this map.
    check(unsafe { libc::syscall(libc::SYS_bpf, MAP_GET_NEXT_KEY, request.as_ptr(), size_of_val(&request)) }).ok()?;
    from_bytes(&next)
}

/// Reads up to `limit` entries of a hash map from the bucket `from`. Returns them, and where to go on if more follow.
pub fn read_batch<K: aya::Pod, V: aya::Pod>(
    map: &HashMap<MapData, K, V>,
    from: u32,
    limit: usize,
) -> io::Result<Entries<K, V>> {
    const MAP_LOOKUP_BATCH: libc::c_long = 24;
    #[repr(C)]
    struct Batch {
        from: u64,
        next: u64,
        keys: u64,
        values: u64,
        count: u32,
        map: u32,
        flags: [u64; 2],
    }
    let (mut keys, mut values, mut next) = (vec![0u8; limit * size_of::<K>()], vec![0u8; limit * size_of::<V>()], 0u32);
    let mut batch = Batch {
        from: &raw const from as u64,
        next: &raw mut next as u64,
        keys: keys.as_mut_ptr() as u64,
        values: values.as_mut_ptr() as u64,
        count: limit as u32,
        map: map.map().fd().as_fd().as_raw_fd() as u32,
        flags: [0; 2],
    };
    // SAFETY: the kernel writes `next` and at most `count` keys and values, whose sizes aya has checked for this map.
    let result = check(unsafe { libc::syscall(libc::SYS_bpf, MAP_LOOKUP_BATCH, &raw mut batch, size_of::<Batch>()) });
    let next = match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => None,
        result => result.map(|()| Some(next))?,
    };
    let entries = keys.chunks(size_of::<K>()).zip(values.chunks(size_of::<V>())).take(batch.count as usize);
    Ok((entries.filter_map(|(key, value)| from_bytes(key).zip(from_bytes(value))).collect(), next))
}

/// The ids of the programs that are attached to one hook of a cgroup.
pub fn attached_programs(cgroup: BorrowedFd<'_>, attach_type: u32) -> io::Result<Vec<u32>> {
    const PROG_QUERY: libc::c_long = 16;
    /// The kernel's own limit for one hook.
    const MAX_PROGRAMS: u32 = 64;
    #[derive(Default)]
    #[repr(C)]
    struct Query {
        target: u32,
        attach_type: u32,
        flags: [u32; 2],
        ids: u64,
        count: u32,
        /// Newer kernels write further answers here.
        rest: [u32; 25],
    }
    let mut ids = vec![0u32; MAX_PROGRAMS as usize];
    let (target, address) = (cgroup.as_raw_fd() as u32, ids.as_mut_ptr() as u64);
    let mut query = Query { target, attach_type, ids: address, count: MAX_PROGRAMS, ..Query::default() };
    // SAFETY: the kernel writes only within `query`, and at most `count` ids.
    check(unsafe { libc::syscall(libc::SYS_bpf, PROG_QUERY, &raw mut query, size_of::<Query>()) })?;
    ids.truncate(query.count as usize);
    Ok(ids)
}

pub fn namespace_cookie(socket: BorrowedFd<'_>) -> io::Result<u64> {
    const SO_NETNS_COOKIE: libc::c_int = 71;
    let (mut cookie, mut length) = (0u64, 8);
    let value = (&raw mut cookie).cast();
    // SAFETY: the kernel writes at most `length` bytes, which is the size of `cookie`.
    check(unsafe { libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, SO_NETNS_COOKIE, value, &mut length) })?;
    Ok(cookie)
}

/// Brings up the loopback of the socket's network namespace.
pub fn raise_loopback(socket: BorrowedFd<'_>) -> io::Result<()> {
    let mut request = [0u8; size_of::<libc::ifreq>()];
    request[..2].copy_from_slice(b"lo");
    request[libc::IFNAMSIZ..][..2].copy_from_slice(&(libc::IFF_UP as i16).to_ne_bytes());
    // SAFETY: the kernel only reads an `ifreq`, which is the buffer's size.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, request.as_ptr()) })
}

fn check(result: impl Into<i64>) -> io::Result<()> {
    if result.into() < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Loading parses the kernel's BTF into some 20 MB, which the C library would otherwise keep.
pub fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it only hands back pages that nothing uses.
    unsafe {
        libc::malloc_trim(0)
    };
}

/// Some of a map's entries, and the place of the next ones.
pub type Entries<K, V> = (Vec<(K, V)>, Option<u32>);
