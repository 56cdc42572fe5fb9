#!/usr/bin/env bash
# Runs the scenarios beside real CNI plugins, firewalls, Docker and keepalived, and beside stand-ins for other networks.
# The arguments go to the scenario runner. LAB_BINARY and LAB_PROGRAM choose another subject than the release binary.
set -euo pipefail
cd "$(dirname "$0")/.."

export LAB_NEIGHBOURS=$PWD/.lab/neighbours
mkdir -p .lab
flock .lab scripts/unpack-neighbours.sh "$LAB_NEIGHBOURS"

if [[ -z ${LAB_BINARY:-} && ${LAB_PROGRAM:-fairlead} == fairlead ]]; then
    make build
    LAB_BINARY=$(realpath "${CARGO_TARGET_DIR:-target}")/release/fairlead
    export LAB_BINARY
fi
exec make scenarios ARGS="${*:-real_neighbours::}"
