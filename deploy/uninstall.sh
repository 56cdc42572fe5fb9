#!/usr/bin/env bash
# Removes Fairlead from the cluster that kubectl points at, however it was installed, and its rules from every node.
# Each node keeps them until its kube-proxy serves. It is safe to run again.
set -euo pipefail

PATIENCE=${UNINSTALL_TIMEOUT:-10m}
MANIFEST=$(dirname "$0")/uninstall.yaml
OURS=app.kubernetes.io/name=fairlead
# Fairlead's own pods have the first label too.
KUBE_PROXYS='k8s-app=kube-proxy,app.kubernetes.io/name!=fairlead'
REMOVERS=app.kubernetes.io/name=fairlead-uninstall
RESTART=fairlead-uninstall=restart

fail() { echo "$*" >&2 && exit 1; }
refuse() { fail "$* Nothing was changed."; }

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

# One line for each object of the kind $1 with the labels $2, of the JSONPath $3.
list() { kubectl get "$1" --all-namespaces -l "$2" -o "jsonpath={range .items[*]}$3{\"\\n\"}{end}" | sort; }
# The lines of $1 whose node is among those of $2, or is not if $3 is 0.
on_nodes() { awk -v wanted="${3:-1}" 'NR == FNR { has[$1]; next } NF && ($1 in has) == wanted' <(echo "$2") - <<<"$1"; }
nodes_of() { cut -d ' ' -f 1 | uniq | xargs; }

# Runs `fairlead $1` on every node, and shows the pods in which it did not end well.
on_every_node() {
    sed -e "s|image: .*|image: $image|" -e "s|--uninstall,|$1,|" "$MANIFEST" | kubectl apply -f - || return
    kubectl --namespace kube-system rollout status daemonset/fairlead-uninstall --timeout "$PATIENCE" && return
    kubectl --namespace kube-system get pods -l "$REMOVERS" -o wide >&2
    kubectl --namespace kube-system logs -l "$REMOVERS" -c remove --tail 1 --prefix --ignore-errors >&2
    return 1
}

swapped=$(list pods "$KUBE_PROXYS" '{.spec.nodeName} {.spec.containers[0].image}' |
    awk -v image="$image" '$2 == image || $2 ~ /fairlead[^\/]*$/' | nodes_of)
[[ -z $swapped ]] || refuse "kube-proxy's pod has Fairlead's image on: $swapped
Set its image back first, or delete its DaemonSet."

bpf_roots=$(list daemonsets "$OURS" '{.spec.template.spec.volumes[?(@.name=="bpf")].hostPath.path}')
for root in $bpf_roots; do
    grep -qF "path: $root" "$MANIFEST" || refuse "The agents' BPF file system is $root. Name it in $MANIFEST too."
done

beside=
if [[ $task == --uninstall ]]; then
    agents=$(list pods "$OURS" '{.spec.nodeName}')
    successors=$(list pods "$KUBE_PROXYS" \
        '{.spec.nodeName} {.metadata.namespace} {.metadata.name} {.status.containerStatuses[0].ready}{.metadata.deletionTimestamp}' |
        awk '$4 == "true"')
    orphans=$(on_nodes "$agents" "$successors" 0 | nodes_of)
    [[ -z $orphans ]] || refuse "no kube-proxy runs on: $orphans
Bring it back first. If another proxy takes over, or none, pass --without-kube-proxy."
    beside=$(on_nodes "$successors" "$agents")
fi

# A pod that went on trying could take the rules of a later installation, between two of its agents.
trap 'kubectl --namespace kube-system delete daemonset fairlead-uninstall --cascade=foreground --ignore-not-found --timeout 1m' EXIT
on_every_node --version || refuse "The pods that remove the rules do not start. Check the image, and $MANIFEST."

# A running Fairlead removes kube-proxy's rules, and kube-proxy may not notice for an hour. So those pods start
# again once Fairlead has ended. The label remembers that, should this script be cut short.
for namespace in $(cut -d ' ' -f 2 <<<"$beside" | sort -u); do
    awk -v namespace="$namespace" '$2 == namespace { print "pod/" $3 }' <<<"$beside" |
        xargs sh -c 'kubectl --namespace "$0" label --overwrite "$@" '"$RESTART" "$namespace"
done

installed=$(list daemonsets "$OURS" '{.metadata.namespace} {.metadata.name} {.metadata.annotations.meta\.helm\.sh/release-name}')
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

on_every_node "$task" || fail "Some nodes are not clean yet. Run this again once the cause is gone."
echo "Fairlead is removed."
