//! A host: a process that holds a network namespace and makes sockets in it on request.
//!
//! A socket belongs for life to the namespace and cgroup of the process that made it, so a scenario can use the
//! sockets of many hosts from one thread.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{IoSlice, IoSliceMut, Read, Write};
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::signal::{Signal, kill};
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};
use nix::unistd::Pid;
use parking_lot::Mutex;
use socket2::{Domain, Socket, Type};

use crate::{Family, PerFamily, eventually, isolation, program};

const HOLD: &str = "FAIRLEAD_LAB_HOLD";
/// Names a process whose network namespace the host joins, in place of making one.
const JOIN: &str = "FAIRLEAD_LAB_JOIN";
const IS_NODE: &str = "FAIRLEAD_LAB_NODE";

/// All of these are per network namespace.
const SYSCTLS: [(&str, &str); 11] = [
    ("ipv6/conf/all/accept_dad", "0"),
    ("ipv6/conf/default/accept_dad", "0"),
    ("ipv6/conf/default/accept_redirects", "0"),
    ("ipv6/icmp/ratelimit", "0"),
    ("ipv4/icmp_ratelimit", "0"),
    ("ipv4/ip_forward", "0"),
    ("ipv4/conf/all/send_redirects", "0"),
    ("ipv4/conf/default/send_redirects", "0"),
    ("ipv4/conf/all/rp_filter", "0"),
    ("ipv4/conf/default/rp_filter", "0"),
    ("ipv4/conf/all/route_localnet", "0"),
];

pub(crate) fn unique_number() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

pub struct Host {
    pub name: &'static str,
    pub addresses: PerFamily<IpAddr>,
    /// The name of the node that it runs on, for a pod or a node.
    pub node: Option<&'static str>,
    /// How many datagrams its UDP backends have received.
    pub datagrams: Arc<AtomicU64>,
    pub(crate) memory: crate::expect::Memory,
    pub cgroup: PathBuf,
    holder: Child,
    channel: Mutex<UnixStream>,
}

impl Host {
    /// A pod's cgroup lies below its node's. A node gets its own mounts and cgroup namespace too.
    pub(crate) fn start(
        name: &'static str,
        addresses: [String; 2],
        node: Option<&'static str>,
        parent: Option<&Host>,
    ) -> Self {
        Self::start_in(None, name, addresses, node, parent)
    }

    /// With `network`, the host stands in the network namespace of that process.
    pub(crate) fn start_in(
        network: Option<u32>,
        name: &'static str,
        addresses: [String; 2],
        node: Option<&'static str>,
        parent: Option<&Host>,
    ) -> Self {
        let cgroup =
            parent.map_or_else(isolation::cgroup, |it| it.cgroup.clone()).join(format!("{name}-{}", unique_number()));
        fs::create_dir(&cgroup).expect("a cgroup for the host");
        let (mut channel, theirs) = UnixStream::pair().expect("a socket pair");
        let holder = Command::new(std::env::current_exe().expect("the running program has a path"))
            .env(HOLD, &cgroup)
            .envs((node == Some(name)).then_some((IS_NODE, "1")))
            .envs(network.map(|pid| (JOIN, pid.to_string())))
            .stdin(OwnedFd::from(theirs))
            .spawn()
            .expect("the host's process starts");
        channel.read_exact(&mut [0]).expect("the host's namespaces are made");
        let addresses = PerFamily::from_fn(|family| addresses[family as usize].parse().expect("an address"));
        let (datagrams, memory) = Default::default();
        Self { name, addresses, node, datagrams, memory, cgroup, holder, channel: Mutex::new(channel) }
    }

    pub fn pid(&self) -> u32 {
        self.holder.id()
    }

    pub fn socket(&self, family: Family, kind: Type, protocol: i32) -> Socket {
        let mut channel = self.channel.lock();
        let request = [family.pick(Domain::IPV4, Domain::IPV6).into(), kind.into(), protocol];
        channel.write_all(&request.map(|number: i32| number as u8)).expect("the host is running");
        let (mut byte, mut space) = ([0], nix::cmsg_space!(i32));
        let mut buffers = [IoSliceMut::new(&mut byte)];
        let reply = recvmsg::<()>(channel.as_raw_fd(), &mut buffers, Some(&mut space), MsgFlags::MSG_CMSG_CLOEXEC);
        match reply.ok().and_then(|reply| reply.cmsgs().ok()?.next()) {
            #[allow(unsafe_code)]
            // SAFETY: the kernel has just installed this descriptor, and nothing else knows of it.
            Some(ControlMessageOwned::ScmRights(received)) => unsafe { Socket::from_raw_fd(received[0]) },
            _ => panic!("{} cannot make the socket {request:?}", self.name),
        }
    }

    /// A command that runs in the host's namespaces and cgroup.
    pub fn command(&self, path: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("/bin/sh");
        command.args(["-c", r#"echo $$ > "$0/cgroup.procs" && exec "$@""#]).arg(&self.cgroup).arg(program("nsenter"));
        command.args(["--target", &self.pid().to_string(), "--net", "--mount", "--cgroup"]).arg(path);
        command.env("PATH", search_path()).stdin(Stdio::null());
        command
    }

    /// Runs a shell script that must succeed, and returns what it printed.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let output = Command::new(program("nsenter"))
            .args(["--target", &self.pid().to_string(), "--net", "--mount", "/bin/sh", "-ec", script])
            .env("PATH", search_path())
            .output()
            .expect("a shell starts");
        assert!(output.status.success(), "on {}: {script}\n{}", self.name, String::from_utf8_lossy(&output.stderr));
        String::from_utf8_lossy(&output.stdout).into_owned()
    }

    /// Runs `ip` commands, one a line.
    #[track_caller]
    pub fn ip(&self, commands: &str) {
        self.sh(&format!("ip -batch - <<'END'\n{commands}\nEND"));
    }

    #[track_caller]
    pub fn nft(&self, ruleset: &str) {
        self.sh(&format!("nft -f - <<'END'\n{ruleset}\nEND"));
    }

    /// Runs `work` on a thread in the host's network namespace.
    pub fn within<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let enter = self.namespace_entry();
        std::thread::scope(|scope| {
            let thread = scope.spawn(|| {
                enter();
                work()
            });
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    /// A function that moves the calling thread into the host's network namespace.
    pub(crate) fn namespace_entry(&self) -> impl Fn() + Send + Sync + use<> {
        let namespace = File::open(format!("/proc/{}/ns/net", self.pid())).expect("the host is running");
        move || setns(&namespace, CloneFlags::CLONE_NEWNET).expect("a thread enters the host's namespace")
    }

    /// Sets a value under /proc/sys/net. Only those of the host's own namespace are writable there.
    pub fn sysctl(&self, name: &str, value: &str) {
        self.within(|| set_sysctl(name, value));
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        // A killed proxy's children would run on.
        _ = fs::write(self.cgroup.join("cgroup.kill"), "1");
        _ = self.holder.kill();
        _ = self.holder.wait();
        _ = fs::remove_dir(&self.cgroup);
    }
}

fn search_path() -> String {
    format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap_or_default())
}

fn set_sysctl(name: &str, value: &str) {
    fs::write(format!("/proc/sys/net/{name}"), value).unwrap_or_else(|error| panic!("cannot set net/{name}: {error}"));
}

/// In a process started by [`Host::start`], serves sockets until the lab goes. Elsewhere returns at once.
pub(crate) fn hold_if_asked() {
    let Some(cgroup) = std::env::var_os(HOLD) else { return };
    fs::write(Path::new(&cgroup).join("cgroup.procs"), "0").expect("the host joins its cgroup");
    if let Ok(pid) = std::env::var(JOIN) {
        let namespace = File::open(format!("/proc/{pid}/ns/net")).expect("the process is running");
        setns(namespace, CloneFlags::CLONE_NEWNET).expect("the host joins the process's network");
    } else {
        make_namespaces();
    }
    serve_sockets()
}

fn make_namespaces() {
    unshare(CloneFlags::CLONE_NEWNET).expect("a new network namespace");
    if std::env::var_os(IS_NODE).is_some() {
        unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWCGROUP).expect("the node's namespaces");
        for (kind, at) in
            [("tmpfs", "/run"), ("tmpfs", "/sys/fs/cgroup"), ("cgroup2", "/sys/fs/cgroup"), ("bpf", "/sys/fs/bpf")]
        {
            isolation::mount_new(kind, Path::new(at));
        }
        isolation::make_read_only(Path::new("/sys/module"));
    }
    SYSCTLS.into_iter().for_each(|(name, value)| set_sysctl(name, value));
}

fn serve_sockets() -> ! {
    let mut channel = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned().expect("a channel to the lab"));
    channel.write_all(&[0]).expect("the lab is listening");
    let mut request = [0; 3];
    while channel.read_exact(&mut request).is_ok() {
        let [domain, kind, protocol] = request.map(i32::from);
        let socket = Socket::new(domain.into(), kind.into(), Some(protocol.into()));
        let descriptors: Vec<_> = socket.iter().map(AsRawFd::as_raw_fd).collect();
        let rights = [ControlMessage::ScmRights(&descriptors)];
        _ = sendmsg::<()>(channel.as_raw_fd(), &[IoSlice::new(&[0])], &rights, MsgFlags::empty(), None);
    }
    std::process::exit(0);
}

/// A program that the lab started. It is killed when dropped, and its log is shown if a scenario failed.
pub struct Process {
    child: Child,
    log: PathBuf,
    /// How much of the log a failure shows.
    pub(crate) log_lines: usize,
}

impl Process {
    pub fn start(name: &str, command: &mut Command) -> Self {
        let log = isolation::scratch().join(format!("{name}-{}.log", unique_number()));
        let file = File::create(&log).expect("a log file");
        let child = command.stdout(file.try_clone().expect("a log file")).stderr(file).spawn();
        Self { child: child.unwrap_or_else(|error| panic!("cannot start {name}: {error}")), log, log_lines: 0 }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    #[track_caller]
    pub fn logs(&self, text: &str) {
        eventually(&format!("a log line with {text:?}"), || crate::require(self.log().contains(text), "no such line"));
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid() as i32), signal).expect("the process is there");
    }

    #[track_caller]
    pub fn exit_status(&mut self) -> ExitStatus {
        eventually("the process ends", || self.child.try_wait().ok().flatten().ok_or("it is running".into()))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let ended_early = matches!(self.child.try_wait(), Ok(Some(_)));
        _ = self.child.kill();
        _ = self.child.wait();
        if std::thread::panicking() && (ended_early || self.log_lines > 0) {
            let log = self.log();
            let tail: Vec<_> = log.lines().rev().take(if ended_early { 30 } else { self.log_lines }).collect();
            eprintln!("--- {:?}\n{}", self.log.file_name(), tail.into_iter().rev().collect::<Vec<_>>().join("\n"));
        }
        _ = fs::remove_file(&self.log);
    }
}
