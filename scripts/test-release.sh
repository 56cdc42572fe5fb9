#!/usr/bin/env bash
# Runs what CI has no time for, goes on after a failure, and ends with one table of results.
set -uo pipefail
cd "$(dirname "$0")/.." || exit
# The image as it ships.
export PROFILE=${PROFILE:-release}
logs=${CARGO_TARGET_DIR:-target}/release-logs
rm -rf "$logs"
mkdir -p "$logs"

rows=()
status=0
check() {
    local name=$1 log=$logs/${1// /-}.log result=passed counts
    SECONDS=0
    "${@:2}" </dev/null 2>&1 | tee "$log" || { result=FAILED && status=1; }
    counts=$(tr -d '\r' <"$log" | awk '/^test result: / { ok += $4; bad += $6; any = 1 } END { if (any) print ok " of " ok + bad }')
    rows+=("$(printf '%-20s %-7s %-12s %3d min %02d s' "$name" $result "$counts" $((SECONDS / 60)) $((SECONDS % 60)))")
}

# Runs each command that `make cluster` suggests, which it indents. The last ends the cluster.
try_cluster() {
    local printed command failed=0
    printed=$(make cluster) || return
    echo "$printed"
    while read -ra command; do
        "${command[@]}" </dev/null || failed=1
    done < <(grep -E '^ +scripts/cluster.sh ' <<<"$printed")
    [[ $failed == 0 && ! -e ${CARGO_TARGET_DIR:-target}/cluster ]]
}

while read -r _ goal _; do
    case $goal in
    # That one is CI's.
    test) ;;
    cluster) check "make cluster" try_cluster ;;
    *) check "make $goal" make "$goal" ;;
    esac
done < <(grep '^make ' README.md)
check "other scenarios" env LAB_REST=1 make scenarios
for goal in test-image test-cluster test-upgrade test-package test-kernel; do
    check "make $goal" make "$goal"
done

printf '\n%-20s %-7s %-12s %12s\n' CHECK RESULT TESTS TIME
printf '%s\n' "${rows[@]}"
((status == 0)) || echo "The logs are in $logs."
exit $status
