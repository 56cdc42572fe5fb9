#!/usr/bin/env bash
# Unpacks the programs that share a node with Fairlead into the folder $1, with whatever they need that is not installed.
# Nothing is installed: these packages would start services and take over the machine's firewall.
set -euo pipefail
root=$1

PACKAGES=(containernetworking-plugins firewalld ufw docker.io containerd runc keepalived dbus-daemon busybox-static)

unpack() {
    local needed
    [[ $(apt-cache policy firewalld) == *'Candidate: '[0-9]* ]] || "$(dirname "$0")/as-root.sh" apt-get update -qq
    mapfile -t needed < <(apt-get install --simulate --no-install-recommends "${PACKAGES[@]}" | awk '/^Inst/ { print $2 }')

    rm -rf "$root"
    mkdir -p "$root"/packages "$root"/usr/{bin,sbin,lib}
    # A lab node lays this over the machine's files, where these are links too.
    ln -s usr/bin usr/sbin usr/lib "$root"
    (cd "$root/packages" && apt-get download -qq -o APT::Sandbox::User="$(id -un)" "${PACKAGES[@]}" "${needed[@]}")
    for package in "$root"/packages/*.deb; do
        dpkg-deb --fsys-tarfile "$package" | tar -x --keep-directory-symlink -C "$root"
        dpkg-deb --show "$package" >>"$root/versions"
    done
    rm -r "$root/packages"
}

if ! command -v apt-get >/dev/null; then
    echo "the neighbours are Debian's packages; use Debian or Ubuntu" >&2
    exit 1
fi
if [[ $(cat "$root/unpacked" 2>/dev/null) != "${PACKAGES[*]}" ]]; then
    unpack
    echo "${PACKAGES[*]}" >"$root/unpacked"
fi
