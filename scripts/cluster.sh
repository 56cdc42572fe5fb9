#!/usr/bin/env bash
# The cluster that `make cluster` leaves running, in namespaces linked to nothing outside.
#   scripts/cluster.sh kubectl|helm ARGUMENTS...
#   scripts/cluster.sh on node1|node2|outside COMMAND...
#   scripts/cluster.sh down
set -euo pipefail
checkout=$(realpath "$(dirname "$0")/..")
target=$(cd "$checkout" && realpath -m "${CARGO_TARGET_DIR:-target}")
state=$target/cluster
export PATH="${KUBEBUILDER_ASSETS:+$KUBEBUILDER_ASSETS:}$PATH:$checkout/.lab/bin:/usr/sbin"

fail() { echo "$*" >&2 && exit 1; }
root() { "$checkout/scripts/as-root.sh" "$@"; }
# The cluster holds this lock for as long as it runs.
is_up() { [[ -e $state/lock ]] && ! flock --nonblock "$state/lock" true; }

# A process of the host $1, which the cluster names by its cgroup.
pid_of() {
    is_up && [[ -e $state/ready ]] || fail "no cluster is running; start one with make cluster"
    [[ -e $state/$1.host ]] || fail "there is no host $1"
    sort -n "$(<"$state/$1.host")/cgroup.procs" | sed -n 1p
}

up() {
    ! is_up || fail "a cluster is running already; end it with scripts/cluster.sh down"
    root rm -rf "$state"
    mkdir -p "$state"
    touch "$state/wanted" "$state/lock"
    # sudo may ask for a password, which it cannot do in the background.
    root env LAB_IMAGE="$target/image" setsid --fork flock "$state/lock" "$target/debug/try-cluster" "$state" \
        &>"$state/log" </dev/null
    until [[ -e $state/ready ]]; do
        sleep 1
        is_up || fail "$(<"$state/log")"
    done
    cat <<END

A cluster of two nodes is running, with Fairlead, CoreDNS and the application web. Try:

    scripts/cluster.sh kubectl get pods --all-namespaces --output wide
    scripts/cluster.sh kubectl -n lab exec daemonset/client -- app ask web:80
    scripts/cluster.sh kubectl fairlead explain lab/web --probe
    scripts/cluster.sh on node1 nft list table ip fairlead

End it with:

    scripts/cluster.sh down
END
}

case ${1:-} in
up) up ;;
down)
    rm -f "$state/wanted"
    [[ ! -e $state/lock ]] || flock "$state/lock" true
    root rm -rf "$state"
    ;;
kubectl | helm)
    pid=$(pid_of control-plane)
    root nsenter --target "$pid" --net env NO_PROXY='*' KUBECONFIG="$state/kubeconfig" HOME="$state" \
        PATH="$PATH:$target/debug" "$@"
    ;;
on)
    pid=$(pid_of "${2:-}")
    root nsenter --target "$pid" --net --mount --pid --cgroup "${@:3}"
    ;;
*) sed -n '2,5s/^# //p' "$0" >&2 && exit 2 ;;
esac
