#!/usr/bin/env bash
# Removes Fairlead from the cluster that kubectl points at, however it was installed, and its rules from every node.
# Each node keeps them until its kube-proxy serves. It is safe to run again.
set -euo pipefail

PATIENCE=${UNINSTALL_TIMEOUT:-10m}
OURS=app.kubernetes.io/name=fairlead
# Fairlead's own pods have the first label too.
KUBE_PROXYS='k8s-app=kube-proxy,app.kubernetes.io/name!=fairlead'
RESTART=fairlead-uninstall=restart

fail() { echo "$*" >&2 && exit 1; }

task=--uninstall
if [[ ${1:-} == --without-kube-proxy ]]; then
    task=--cleanup
    shift
fi
if (($# != 1)) || [[ ! $1 =~ ^[[:alnum:]][[:alnum:]._:/@-]*$ ]]; then
    echo "usage: $0 [--without-kube-proxy] FAIRLEAD_IMAGE" >&2
    exit 2
fi
image=$1

pods() {
    kubectl get pods --all-namespaces "$@" -o 'jsonpath={range .items[*]}{.spec.nodeName} {.metadata.namespace} {.metadata.name}{"\n"}{end}' | sort
}
# The lines of $1 whose node is among those of $2, or is not if $3 is 0.
on_nodes() { awk -v wanted="${3:-1}" 'NR == FNR { has[$1]; next } NF && ($1 in has) == wanted' <(echo "$2") - <<<"$1"; }

if [[ $task == --uninstall ]]; then
    agents=$(pods -l "$OURS")
    successors=$(pods -l "$KUBE_PROXYS" --field-selector status.phase=Running)
    orphans=$(on_nodes "$agents" "$successors" 0 | cut -d ' ' -f 1 | uniq | xargs)
    [[ -z $orphans ]] || fail "no kube-proxy runs on: $orphans
Bring it back first. If another proxy takes over, or none, pass --without-kube-proxy. Nothing was changed."
    # A running Fairlead removes kube-proxy's rules, and kube-proxy may not notice for an hour. So those pods start
    # again once Fairlead has ended. The label remembers that, should this script be cut short.
    beside=$(on_nodes "$successors" "$agents")
    for namespace in $(cut -d ' ' -f 2 <<<"$beside" | sort -u); do
        awk -v namespace="$namespace" '$2 == namespace { print "pod/" $3 }' <<<"$beside" |
            xargs sh -c 'kubectl --namespace "$0" label --overwrite "$@" '"$RESTART" "$namespace"
    done
fi

installed=$(kubectl get daemonsets --all-namespaces -l "$OURS" -o \
    'jsonpath={range .items[*]}{.metadata.namespace} {.metadata.name} {.metadata.annotations.meta\.helm\.sh/release-name}{"\n"}{end}')
while read -r namespace name release; do
    if [[ -n $release ]]; then
        helm uninstall "$release" --namespace "$namespace"
    elif [[ -n $name ]]; then
        kubectl --namespace "$namespace" delete daemonsets,serviceaccounts,clusterroles,clusterrolebindings \
            -l "$OURS,app.kubernetes.io/instance=$name"
    fi
done <<<"$installed"
kubectl wait pods --all-namespaces -l "$OURS" --for delete --timeout "$PATIENCE"
kubectl delete pods --all-namespaces -l "$RESTART" --ignore-not-found --timeout "$PATIENCE"

sed -e "s|image: .*|image: $image|" -e "s|--uninstall,|$task,|" "$(dirname "$0")/uninstall.yaml" | kubectl apply -f -
if ! kubectl --namespace kube-system rollout status daemonset/fairlead-uninstall --timeout "$PATIENCE"; then
    kubectl --namespace kube-system get pods -l app.kubernetes.io/name=fairlead-uninstall -o wide >&2
    kubectl --namespace kube-system logs -l app.kubernetes.io/name=fairlead-uninstall -c remove --tail 1 --prefix --ignore-errors >&2 || true
    fail "Some nodes are not clean yet, and their pods go on trying. Run this again once the cause is gone."
fi
kubectl --namespace kube-system delete daemonset fairlead-uninstall --cascade=foreground
echo "Fairlead is removed."
