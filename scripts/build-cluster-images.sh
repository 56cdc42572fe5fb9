#!/usr/bin/env bash
# Packs what the lab's cluster runs into $1/images.tar. Each image is one more layer on the Fairlead image that
# build-test-image.sh has left in the folder $1. With the release's folder as $2, that release is among them.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$(realpath "$1")
app=$(realpath "${CARGO_TARGET_DIR:-target}")/debug/app
export PATH="${KUBEBUILDER_ASSETS:+$KUBEBUILDER_ASSETS:}$PATH:$PWD/.lab/bin:/usr/sbin"

buildah() { scripts/buildah.sh "$work" "$@"; }
layer=$(mktemp -d)
trap 'rm -rf "$layer"' EXIT
chmod 755 "$layer"

add() { install -D "$1" "$layer/usr/local/bin/$2"; }

# pack NAME ENTRYPOINT [UNWANTED] takes what has been added since the last.
pack() {
    local container
    container=$(buildah from --pull-never localhost/fairlead)
    buildah add --quiet "$container" "$layer" /
    [[ -z ${3:-} ]] || scripts/as-root.sh rm "$(buildah mount "$container")/usr/local/bin/$3"
    buildah config --entrypoint "[\"$2\"]" "$container"
    buildah commit --quiet --rm "$container" "oci:$work/registry:$1" >/dev/null
    rm -rf "${layer:?}"/*
}

add "$app" app && pack registry.example/app:1 app
# Under any other name, the application does nothing for ever.
add "$app" pause && pack registry.example/pause:1 pause
add "$app" fairlead && pack registry.example/fairlead:broken fairlead
add "$(command -v coredns)" coredns && pack registry.example/coredns:lab coredns
[[ -z ${2:-} ]] || { add "$2/fairlead" fairlead && pack registry.example/fairlead:release fairlead; }

# As upstream's image does, kube-proxy's has nft, and iptables under its usual names. It has no Fairlead.
add "$(command -v kube-proxy)" kube-proxy
add "$(command -v nft)" nft
ldd "$(command -v nft)" | grep -oP '=> \K/\S+' | while read -r library; do
    path=$(realpath "$(dirname "$library")")/$(basename "$library")
    scripts/as-root.sh test -e "$work/rootfs$path" || install -D "$library" "$layer$path"
done
for name in ip{,6}tables{,-save,-restore}; do ln -s /usr/sbin/xtables-nft-multi "$layer/usr/local/bin/$name"; done
pack "registry.k8s.io/kube-proxy:$(kubeadm version --output short)" kube-proxy fairlead

scripts/as-root.sh tar -cf "$work/images.tar" -C "$work/registry" .
