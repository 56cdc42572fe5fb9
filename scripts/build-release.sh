#!/usr/bin/env bash
# Builds the last release from git, once, and prints the folder that holds its binary and its deploy/.
set -euo pipefail
cd "$(dirname "$0")/.."

RELEASE=ee780113fe599bf965456b188fde5e05799e314e

target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
folder=$target/upgrade/$RELEASE

# In a target folder of its own: cargo would take the release's crates and the current ones for the same.
build_release() {
    local work=$folder/work
    if ! git cat-file -e "$RELEASE^{commit}"; then
        echo "the release $RELEASE is not in this clone; run git fetch --unshallow" >&2
        exit 1
    fi
    rm -rf "$work"
    mkdir -p "$work/target/debug"
    git archive "$RELEASE" | tar -x -C "$work"
    # The dependencies that are compiled already, and nothing of Fairlead itself.
    (cd "$target/debug" && find .fingerprint build deps -mindepth 1 -maxdepth 1 ! -name '*fairlead*' \
        \( -type d -o -name 'lib*' -o -name '*.d' \) -exec cp -a --parents -t "$work/target/debug" {} +)
    (cd "$work" && CARGO_TARGET_DIR=target CARGO_INCREMENTAL=0 cargo build --locked --workspace --bin fairlead)
    mv "$work/target/debug/fairlead" "$folder"
    rm -rf "$work"
}

cargo build --locked --workspace
mkdir -p "$folder"
(
    flock 9
    [[ -x $folder/fairlead ]] || build_release
    git archive "$RELEASE" deploy | tar -x -C "$folder"
) 9<"$folder" >&2
echo "$folder"
