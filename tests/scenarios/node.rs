//! What an operator, or another program, does on node1.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::PathBuf;
use std::process::Command;

use aya::maps::{HashMap, Map, MapData};

use crate::support::*;

pub const NOT_EBPF: &str = "it is about the ebpf mode";

pub fn is_not_ebpf(subject: Subject) -> bool {
    subject != Subject::fairlead(Mode::Ebpf)
}

/// The edge path's subjects share everything else with the plain ebpf mode.
pub fn has_edge(subject: Subject) -> bool {
    subject.mode_flag() == "--proxy-mode=ebpf" && is_not_ebpf(subject)
}

pub const SAME_WITH_EDGE: &str = "the edge path does not bear on it";

/// Runs the binary to its end, and returns its exit status and all that it printed.
pub fn fairlead(lab: &Lab<'_>, arguments: &[&str]) -> (i32, String) {
    finish(lab.node1.command(program("fairlead")).args(arguments))
}

pub fn finish(command: &mut Command) -> (i32, String) {
    let output = command.output().expect("the program starts");
    (output.status.code().unwrap_or(-1), String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned())
}

#[track_caller]
pub fn report(lab: &Lab<'_>, arguments: &[&str]) -> (i32, Value) {
    let (status, text) = fairlead(lab, &[arguments, &["-o", "json"]].concat());
    (status, serde_json::from_str(&text).unwrap_or_else(|_| panic!("{arguments:?} printed {text}")))
}

pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub fn start_as<'a>(lab: &'a Lab<'_>, subject: Subject) -> Proxy<'a> {
    let mut command = subject.command(&lab.node1);
    command.arg("--kubeconfig").arg(lab.api.kubeconfig("proxy")).arg(Lab::cluster_cidr_flag());
    command.args(subject.is_fairlead().then(|| format!("--iptables-variant={}", subject.variant().name())));
    Proxy::spawn(&lab.node1, &mut command)
}

pub fn has_rules_of(lab: &Lab<'_>, subject: Subject) -> bool {
    let saved = || lab.node1.sh(&format!("iptables-{0}-save; ip6tables-{0}-save", subject.variant().name()));
    match (subject.is_fairlead(), subject.is_iptables()) {
        (true, true) => saved().contains("FL-"),
        (true, false) => lab.node1.sh("nft list tables").contains("fairlead"),
        (false, true) => {
            ["KUBE-SERVICES", "KUBE-SEP", "KUBE-FORWARD", "KUBE-PROXY"].iter().any(|it| saved().contains(it))
        }
        (false, false) => lab
            .node1
            .sh("nft list table ip kube-proxy || true; nft list table ip6 kube-proxy || true")
            .contains("chain services"),
    }
}

/// Every rule on the node, in every place.
pub fn all_rules(lab: &Lab<'_>) -> String {
    lab.node1.sh("nft list ruleset 2>/dev/null; for it in iptables ip6tables; do $it-nft-save; $it-legacy-save; done")
}

/// Puts plain files in place of the two conntrack limits, which are the whole machine's. Returns their paths.
pub fn stand_in_for_limits(lab: &Lab<'_>) -> [PathBuf; 2] {
    ["/proc/sys/net/netfilter/nf_conntrack_max", "/sys/module/nf_conntrack/parameters/hashsize"].map(|real| {
        let path = lab.folder.join(real.rsplit('/').next().unwrap());
        lab.node1.sh(&format!("echo 1000 > {path:?}; mount --bind {path:?} {real}"));
        path
    })
}

/// Makes `command` find an iptables-restore that refuses every script with a line that matches the returned file's.
/// It also serves [`during_the_next_restore`].
pub fn with_choosy_restore(lab: &Lab<'_>, command: &mut Command) -> PathBuf {
    let (folder, patterns) = (lab.folder.join("bin"), lab.folder.join("refused"));
    let name = format!("iptables-{}-restore", lab.subject.variant().name());
    let (real, wrapper) = (program(&name), folder.join(name));
    if !wrapper.exists() {
        let intruder = lab.folder.join("intruder");
        let script = format!(
            r#"script=$(cat); if echo "$script" | grep -qf {patterns:?}; then echo refused >&2; exit 1; fi
            if [ -e {intruder:?} ]; then sh {intruder:?}; rm {intruder:?}; fi
            exec {real:?} "$@" <<< "$script""#
        );
        lab.node1.sh(&format!(": > {patterns:?}; mkdir {folder:?}; cat > {wrapper:?} <<'END'\n#!/bin/bash\n{script}\nEND\nchmod +x {wrapper:?}"));
    }
    command.env("PATH", format!("{}:/usr/sbin:/usr/bin:/sbin:/bin", folder.display()));
    patterns
}

/// Runs `command` once, after the proxy has begun its next write. Needs [`with_choosy_restore`].
pub fn during_the_next_restore(lab: &Lab<'_>, command: &str) {
    std::fs::write(lab.folder.join("intruder"), command).unwrap();
}

/// Makes every write to the IPv4 rules fail, until it is dropped. The iptables mode needs [`with_choosy_restore`].
pub enum Jam {
    Restore(PathBuf),
    /// Another process owns the table.
    Owner(#[allow(dead_code, reason = "dropping them frees the table")] (Process, std::io::PipeWriter)),
}

impl Jam {
    pub fn new(lab: &Lab<'_>) -> Self {
        if lab.subject.is_iptables() {
            let patterns = lab.folder.join("refused");
            std::fs::write(&patterns, "COMMIT\n").unwrap();
            return Self::Restore(patterns);
        }
        let (reader, mut writer) = std::io::pipe().unwrap();
        let owner = Process::start("owner", lab.node1.command("nft").arg("--interactive").stdin(reader));
        writeln!(writer, "add table ip fairlead; delete table ip fairlead; add table ip fairlead {{ flags owner; }}")
            .unwrap();
        eventually("the table is owned", || {
            require(
                lab.node1.sh("nft list tables; nft -t list table ip fairlead || true").contains("flags owner"),
                owner.log(),
            )
        });
        Self::Owner((owner, writer))
    }
}

impl Drop for Jam {
    fn drop(&mut self) {
        if let Self::Restore(patterns) = self {
            _ = std::fs::write(patterns, "");
        }
    }
}

/// The kernel's description of each of the proxy's descriptors that has this text in it.
fn descriptors_with(proxy: &Proxy<'_>, text: &str) -> Vec<String> {
    let entries = std::fs::read_dir(format!("/proc/{}/fdinfo", proxy.pid())).unwrap().flatten();
    entries.filter_map(|it| std::fs::read_to_string(it.path()).ok()).filter(|it| it.contains(text)).collect()
}

fn number_in(description: &str, field: &str) -> u32 {
    description.lines().find_map(|line| line.strip_prefix(field)?.trim().parse().ok()).expect("the field")
}

/// The proxy's newest BPF map with keys and values of these sizes.
pub fn bpf_map(proxy: &Proxy<'_>, key: usize, value: usize) -> MapData {
    let maps = descriptors_with(proxy, &format!("key_size:\t{key}\nvalue_size:\t{value}\n"));
    MapData::from_id(maps.iter().map(|it| number_in(it, "map_id:")).max().expect("the map")).unwrap()
}

pub fn hash_map<const KEY: usize, const VALUE: usize>(proxy: &Proxy<'_>) -> HashMap<MapData, [u8; KEY], [u8; VALUE]> {
    Map::HashMap(bpf_map(proxy, KEY, VALUE)).try_into().unwrap()
}

/// The socket path's map of frontends.
pub fn socket_pages(proxy: &Proxy<'_>) -> HashMap<MapData, [u8; 28], [u8; 272]> {
    hash_map(proxy)
}

/// Detaches the proxy's own connect4 program from the node's cgroup.
pub fn detach_connect_hook(proxy: &Proxy<'_>) {
    const LINK_BY_ID: i64 = 30;
    const DETACH: i64 = 34;
    let call = |command: i64, argument: u32| {
        let attributes = [argument, 0, 0];
        #[allow(unsafe_code)]
        // SAFETY: both commands only read their attributes, whose size is given.
        let result =
            unsafe { nix::libc::syscall(nix::libc::SYS_bpf, command, attributes.as_ptr(), size_of_val(&attributes)) };
        u32::try_from(result).expect("the link is there")
    };
    let link = call(
        LINK_BY_ID,
        number_in(&descriptors_with(proxy, "attach_type:\t10\n").pop().expect("the link"), "link_id:"),
    );
    call(DETACH, link);
    nix::unistd::close(link as i32).unwrap();
}

/// All that the mode keeps in the kernel, without what depends on history: slots, tokens and the numbers of lists.
pub fn kernel_state(lab: &Lab<'_>, proxy: &Proxy<'_>) -> BTreeSet<String> {
    let mut state = BTreeSet::from_iter(items(&report(lab, &["dump"]).1["frontends"]).iter().map(Value::to_string));
    if lab.subject.is_iptables() {
        let saved = lab.node1.sh(&format!("iptables-{0}-save; ip6tables-{0}-save", lab.subject.variant().name()));
        let lines = saved.lines().filter(|line| line.contains("FL-"));
        state.extend(lines.map(|line| line.split(" [").next().unwrap().to_owned()));
        return state;
    }
    let listings = ["ip", "ip6"].map(|family| lab.node1.sh(&format!("nft list table {family} fairlead | sed '1d;$d'")));
    for block in
        listings.iter().flat_map(|it| it.trim_end().split("\n\n")).filter(|block| !block.contains("map affinity"))
    {
        let (head, elements) = block.split_once("elements = {").unwrap_or((block, ""));
        // Once it is declared, it stays.
        if (head.contains("-budgets {") || head.contains("set plain")) && elements.is_empty() {
            continue;
        }
        state.insert(head.to_owned());
        if head.contains("-backends") || head.contains("sticky-") {
            state.insert(format!("{head} {} commas", elements.matches(',').count()));
        } else {
            state.extend(
                elements
                    .split([',', '}'])
                    .map(|element| format!("{} {}", head.lines().next().unwrap(), element.trim())),
            );
        }
    }
    if !is_not_ebpf(lab.subject) {
        // Which slot a backend has depends on what came and went before.
        for (key, page) in socket_pages(proxy).iter().flatten() {
            state.insert(format!("{:x?}", (&key[..20], &key[24..], &page[4..16])));
            state.extend(page[16..].chunks(32).map(|slot| format!("{:x?}", (&key[..20], slot))));
        }
    }
    state
}

/// Requires that the next agent finds the rules as it would write them. A relay must announce itself again.
#[track_caller]
pub fn restarts_without_a_write<'a>(lab: &'a Lab<'_>, proxy: Proxy<'_>, flags: &[&str]) -> Proxy<'a> {
    drop(proxy);
    let (before, proxy) = (nftables_generation(&lab.node1), lab.start(flags));
    if lab.subject.is_iptables() {
        assert_eq!(proxy.metrics().sum("kubeproxy_sync_proxy_rules_iptables_last"), 0.0);
    } else if lab.subject.mode != Mode::Userspace {
        assert_eq!(nftables_generation(&lab.node1), before);
    }
    proxy
}
