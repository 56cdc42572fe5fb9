#!/usr/bin/env bash
# Unpacks qemu, the guest's tools and Debian's kernel of the series $2 into the folder $1. Leaves the kernel and its
# initramfs in $1/$2.
# Nothing is installed: qemu's packages can displace others, and an NFS server's would start a service.
set -euo pipefail
folder=$1
series=$2
root=$folder/root
here=$(dirname "$(realpath "$0")")

declare -A SUITES=([5.10]=bullseye [6.1]=bookworm [6.12]=trixie)
TOOLS=(qemu-system-x86 busybox-static kmod ipset ipvsadm nfs-kernel-server debian-archive-keyring)
# What it takes to reach the host's files. The kernel loads all other modules from there.
EARLY_MODULES=(virtio_pci 9pnet_virtio 9p overlay)
# Most of a kernel package, and of no use without hardware.
UNUSED_MODULES=(sound drivers/{gpu,media,scsi,usb,iio,staging,net/wireless,net/ethernet})

fail() {
    echo "$*" >&2
    exit 1
}

extract() {
    dpkg-deb --fsys-tarfile "$1" | tar -x --keep-directory-symlink -C "$root" "${@:2}"
}

unpack_tools() {
    local needed
    if ! apt-cache show "${TOOLS[0]}" &>/dev/null; then
        "$here/as-root.sh" apt-get update -qq
    fi
    mapfile -t needed < <(apt-get install --simulate --no-install-recommends "${TOOLS[@]}" | awk '/^Inst/ { print $2 }')

    rm -rf "$root" "$folder/packages"
    mkdir -p "$root"/usr/{bin,sbin,lib} "$folder/packages"
    # The guest lays this over the host's files, where these are links too.
    ln -s usr/bin usr/sbin usr/lib "$root"
    (cd "$folder/packages" && apt-get download -qq -o APT::Sandbox::User="$(id -un)" "${TOOLS[@]}" "${needed[@]}")
    for package in "$folder"/packages/*.deb; do
        extract "$package"
    done
    rm -r "$folder/packages"
}

unpack_kernel() {
    local packages=$folder/packages suite=${SUITES[$series]} package
    export DEBIAN_KEYRING=$root/usr/share/keyrings/debian-archive-keyring.gpg
    rm -rf "$packages"
    "$here/debian-download.sh" "$suite" "$packages" linux-image-amd64
    package=$(dpkg-deb --field "$packages"/*.deb Depends | grep -o '^linux-image-[^ ]*')
    [[ $package == "linux-image-$series."* ]] || fail "Debian $suite has the kernel '$package', which is not of the series $series"
    "$here/debian-download.sh" "$suite" "$packages" "$package"
    extract "$packages/$package"_*.deb "${UNUSED_MODULES[@]/#/--exclude=kernel/}"
    rm -r "$packages"
    kmod_tool depmod -b "$root" "${package#linux-image-}"
    echo "${package#linux-image-}" >"$root/release-$series"
}

kmod_tool() {
    (LD_LIBRARY_PATH=$root/usr/lib/x86_64-linux-gnu exec -a "$1" "$root/bin/kmod" "${@:2}")
}

make_boot_files() {
    local boot=$folder/$series tree=$folder/initramfs number=10 release
    release=$(<"$root/release-$series")
    rm -rf "$tree"
    mkdir -p "$tree/modules" "$boot"
    cp "$root/bin/busybox" "$tree"
    cp "$here/../tests/kernel/init.sh" "$tree/init"
    kmod_tool modprobe -d "$root" -S "$release" --show-depends -a "${EARLY_MODULES[@]}" |
        awk '$1 == "insmod" && !seen[$2]++ { print $2 }' |
        while read -r module; do
            [[ $module == *.xz ]] && reader=xzcat || reader=cat
            "$tree/busybox" $reader "$module" >"$tree/modules/$number.ko"
            number=$((number + 1))
        done
    (cd "$tree" && find . | ./busybox cpio -o -H newc 2>/dev/null) >"$boot/initramfs.new"
    mv "$boot/initramfs.new" "$boot/initramfs.cpio"
    ln -sf "$root/boot/vmlinuz-$release" "$boot/vmlinuz"
    rm -r "$tree"
}

command -v apt-get >/dev/null && [[ $(dpkg --print-architecture) == amd64 ]] ||
    fail "the guest runs this machine's programs and Debian's packages; use Debian or Ubuntu on amd64"
[[ -v SUITES[$series] ]] || fail "no Debian release is known for Linux $series; add it to SUITES in $0"
if [[ $(cat "$root/tools" 2>/dev/null) != "${TOOLS[*]}" ]]; then
    unpack_tools
    echo "${TOOLS[*]}" >"$root/tools"
fi
[[ -f $root/release-$series ]] || unpack_kernel
make_boot_files
