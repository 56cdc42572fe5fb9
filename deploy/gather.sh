#!/usr/bin/env bash
# Copies what the image needs from a Debian system into the folder $1: the programs, their libraries, their licences.
set -euo pipefail
image=$1

# The chart's init container runs mount.
programs=(/usr/local/bin/fairlead /bin/sh /bin/mount /usr/sbin/ip{,6}tables-{nft,legacy}{,-save,-restore} /usr/lib/*/xtables/lib{xt,ipt,ip6t}_*.so)
mapfile -t libraries < <(ldd "${programs[@]}" | grep -oP '/\S+(?= \(0x)' | sort -u)

mkdir -p "$image"/{run,tmp,var/lib/dpkg/status.d}
ln -s ../run "$image/var/run"
for link in /bin /sbin /lib*; do
    if [[ -L $link ]]; then
        mkdir -p "$image$(realpath "$link")"
        cp -P "$link" "$image"
    fi
done

# Copies a file, and each link on the way to it.
copied=()
copy() {
    local path
    path=$(realpath "$(dirname "$1")")/$(basename "$1")
    cp -P --parents --preserve=mode --remove-destination "$path" "$image"
    # dpkg may know it by its path from before /usr was merged.
    copied+=("$path" "${path#/usr}")
    if [[ -L $path ]]; then
        copy "$(cd "$(dirname "$path")" && realpath --no-symlinks "$(readlink "$path")")"
    fi
}
for file in "${programs[@]}" "${libraries[@]}" /etc/protocols /etc/ssl/certs/ca-certificates.crt /usr/share/doc/fairlead/LICENSE; do
    copy "$file"
done
# Where OpenSSL looks for the system's authorities, which count when a kubeconfig names none.
mkdir -p "$image/usr/lib/ssl"
ln -s /etc/ssl/certs/ca-certificates.crt "$image/usr/lib/ssl/cert.pem"
chmod u-s "$image/bin/mount"
ln -s fairlead "$image/usr/local/bin/kube-proxy"

# Vulnerability scanners look for the packages' records in status.d.
owners=$(dpkg-query --search "${copied[@]}" 2>/dev/null | grep -v '^diversion' | cut -d: -f1 | sort -u || true)
for package in $owners ca-certificates netbase; do
    dpkg-query --status "$package" >"$image/var/lib/dpkg/status.d/$package"
    install -D -m 644 "/usr/share/doc/$package/copyright" "$image/usr/share/doc/$package/copyright"
done
cp -rP --parents /usr/share/common-licenses "$image"
copy /etc/os-release
