#!/usr/bin/env bash
# Builds deploy/Containerfile with no image registry, and unpacks it into the folder $1 for the lab to run.
# Both bases are a debootstrap of this machine's Debian release, with this machine's Rust toolchain lent to the build.
set -euo pipefail
cd "$(dirname "$0")/.."
mkdir -p "$1/cargo"
work=$(realpath "$1")
crates=${CARGO_HOME:-$HOME/.cargo}

root() { scripts/as-root.sh "$@"; }
buildah() { scripts/buildah.sh "$work" "$@"; }

make_base() {
    local mirror suite container
    read -r mirror suite < <(apt-get indextargets --format '$(REPO_URI) $(CODENAME)' 'Label: Debian' | sort -k2) || true
    : "${mirror:=${DEBIAN_MIRROR:-}}" "${suite:=bookworm}"
    root rm -rf "$work/base"
    # Without a mirror, debootstrap takes its own default.
    root unshare --mount debootstrap --variant=minbase "$suite" "$work/base" ${mirror:+"$mirror"}
    root find "$work/base/var/cache/apt/archives" -name '*.deb' -delete
    container=$(buildah from scratch)
    buildah add --quiet "$container" "$work/base" /
    buildah config --env PATH=/opt/rust/bin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin --env "CARGO_HOME=$crates" \
        --env CARGO_NET_OFFLINE=true --env CARGO_TARGET_DIR=/var/cache/cargo "$container"
    buildah commit --quiet --rm "$container" localhost/base
    root rm -rf "$work/base"
}

buildah inspect --type image localhost/base &>/dev/null || make_base
cargo fetch --locked
root rm -rf "$work/rootfs" "$work/registry"
# The manual's own commands, with what they need here. A folder stands in for the registry.
grep '^buildah ' docs/migration.md | while read -ra words; do
    case ${words[1]} in
    build)
        buildah build --layers --pull-never --tag localhost/fairlead \
            --build-arg RUST_BASE=localhost/base --build-arg DEBIAN_BASE=localhost/base --build-arg "PROFILE=${PROFILE:-dev}" \
            --volume "$(rustc --print sysroot):/opt/rust:ro" --volume "$crates/registry:$crates/registry:ro" \
            --volume "$work/cargo:/var/cache/cargo" --output "type=local,dest=$work/rootfs" "${words[@]:2}"
        ;;
    push) buildah push --quiet "${words[@]:2}" "oci:$work/registry:${words[-1]}" ;;
    *) echo "docs/migration.md has a command that is not run: ${words[*]}" >&2 && exit 1 ;;
    esac </dev/null
done
buildah inspect --type image localhost/fairlead >"$work/image.json"
buildah images localhost/fairlead
