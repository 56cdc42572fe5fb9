//! Gives a node programs that are not installed, and keeps what they do inside that node.

use std::path::Path;

use crate::Host;

impl Host {
    /// Lays `programs`, which scripts/unpack-neighbours.sh has filled, over the node's files, with this iptables variant.
    /// Afterwards the node has its own /usr, /etc and /var, loads no module, and can change only its own kernel settings.
    pub fn furnish(&self, programs: &Path, variant: &str) {
        let programs = programs.display();
        self.sh(&format!(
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
}
