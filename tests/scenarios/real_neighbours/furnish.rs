//! Gives a lab node the neighbours' programs, and keeps what they do inside that node.

use crate::support::*;

/// Names the folder that scripts/unpack-neighbours.sh has filled.
pub const PROGRAMS: &str = "LAB_NEIGHBOURS";
/// Arguments of `env`. The caller's environment could name the socket of one of the machine's own daemons.
const ENVIRONMENT: [&str; 4] = ["-i", "PATH=/usr/sbin:/usr/bin", "TMPDIR=/run", "XDG_RUNTIME_DIR=/run"];

/// Afterwards the node has its own /usr, /etc and /var, loads no module, and can change only its own kernel settings.
pub fn furnish(lab: &Lab<'_>, node: &Host) {
    let programs = std::fs::canonicalize(std::env::var_os(PROGRAMS).expect("a folder of programs")).unwrap();
    let (programs, variant) = (programs.display(), lab.subject.variant().name());
    node.sh(&format!(
        r#"for folder in usr etc var; do
            layer=/run/layers/$folder
            mkdir -p $layer/upper $layer/work
            mount -t overlay -o "lowerdir={programs}/$folder:/$folder,upperdir=$layer/upper,workdir=$layer/work" \
                overlay /$folder
        done
        for name in iptables ip6tables; do
            for end in '' -save -restore; do ln -sf xtables-{variant}-multi /usr/sbin/$name$end; done
        done
        for name in modprobe rmmod apparmor_parser; do ln -sf /bin/false /usr/sbin/$name; done

        # The machine's sysfs shows the machine's devices.
        mkdir /run/sysfs
        mount -t sysfs sysfs /run/sysfs
        for folder in class/net devices/virtual/net; do mount --bind /run/sysfs/$folder /sys/$folder; done
        umount /run/sysfs
        mount --bind /proc/sys/net /proc/sys/net
        mount --rbind /proc/sys /proc/sys
        for folder in /proc/sys /sys /; do mount -o remount,bind,ro $folder; done
        [ -w /proc/sys/net/ipv4/ip_forward -a ! -w /proc/sys/kernel/keys/root_maxkeys -a ! -w / ]"#
    ));
}

pub fn daemon(node: &Host, words: &[&str]) -> Process {
    Process::start("neighbour", node.command("env").args(ENVIRONMENT).args(words))
}

/// Returns what the script printed, as an error if it failed.
pub fn attempt(node: &Host, script: &str) -> Result<String, String> {
    let mut command = node.command("env");
    let (status, text) = crate::node::finish(command.args(ENVIRONMENT).args(["sh", "-ec", script]));
    if status == 0 { Ok(text) } else { Err(text) }
}

#[track_caller]
pub fn run(node: &Host, script: &str) -> String {
    match attempt(node, script) {
        Ok(text) => text,
        Err(text) => panic!("on {}: {script}\n{text}", node.name),
    }
}
