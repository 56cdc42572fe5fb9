#!/usr/bin/env bash
# Installs Fairlead outside the checkout, from git and from its packaged crates, and runs scenarios on each binary.
# Git gives the last commit; the crates are packaged from the files as they are.
set -euo pipefail
cd "$(dirname "$0")/.."
checkout=$PWD
# The builds share their dependencies.
builds=$(realpath -m "${CARGO_TARGET_DIR:-target}/packaged/build")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# Cargo would reuse an earlier build: it trusts its git checkouts not to change, and a crate's files have a fixed date.
forget_own_crates() { rm -rf "$builds"/debug/.fingerprint/{kubectl-,}fairlead*; }
options=(--target-dir "$builds" --config 'profile.dev.package."*".debug=false')

forget_own_crates
commit=$(git rev-parse HEAD)
(cd "$work" && cargo install --debug --locked "${options[@]}" --root from-git --git "file://$checkout" --rev "$commit" fairlead)
(cd "$work" && cargo install --debug --locked "${options[@]}" --root from-git --git "file://$checkout" --rev "$commit" kubectl-fairlead)
"$work/from-git/bin/kubectl-fairlead" --version
# The plugin is for laptops, so it may need no C library and nothing of Linux.
if cargo tree --locked -p kubectl-fairlead --target aarch64-apple-darwin --prefix none | grep -E '^(cc|pkg-config|aya|nix|netlink\S*) '; then
    echo "kubectl-fairlead must not depend on the crates above" >&2 && exit 1
fi

cargo package --locked --workspace --exclude=fairlead-{lab,bench,fuzz} --no-verify --allow-dirty \
    --target-dir "$work/target"
patches=()
for crate in "$work"/target/package/*.crate; do
    name=$(basename "${crate%-[0-9]*}")
    mkdir "$work/$name"
    tar -xzf "$crate" -C "$work/$name" --strip-components=1
    cmp LICENSE "$work/$name/LICENSE"
    # Stands in for the registry, where the other crates would be.
    [[ $name != fairlead-* ]] || patches+=(--config "patch.crates-io.$name.path='$work/$name'")
done
forget_own_crates
(cd "$work/fairlead" && cargo build "${options[@]}" "${patches[@]}")
mkdir -p "$work/from-crates/bin"
cp "$builds/debug/fairlead" "$work/from-crates/bin"
rm -rf "$work"/{kubectl-,}fairlead*

for source in from-git from-crates; do
    echo "The binary $source:"
    LAB_BINARY=$work/$source/bin/fairlead make scenarios ARGS=basics::a_pod_reaches_itself,basics::ports_of_one_service
done
