#!/usr/bin/env bash
# Removes Fairlead from the cluster that kubectl points at, however it was installed, and its rules from every node.
# Each node keeps them until its kube-proxy serves. It is safe to run again.
set -euo pipefail

PATIENCE=${UNINSTALL_TIMEOUT:-10m}
OURS=app.kubernetes.io/name=fairlead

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

nodes_of() { kubectl get pods --all-namespaces "$@" -o 'jsonpath={range .items[*]}{.spec.nodeName}{"\n"}{end}' | sort -u; }

if [[ $task == --uninstall ]]; then
    served=$(nodes_of -l "$OURS")
    # Fairlead's own pods have the first label too.
    succeeded=$(nodes_of -l "k8s-app=kube-proxy,${OURS/=/!=}" --field-selector status.phase=Running)
    orphans=$(comm -23 <(echo "$served") <(echo "$succeeded") | xargs)
    [[ -z $orphans ]] || fail "no kube-proxy runs on: $orphans
Bring it back first. If another proxy takes over, or none, pass --without-kube-proxy. Nothing was changed."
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

sed -e "s|image: .*|image: $image|" -e "s|--uninstall,|$task,|" "$(dirname "$0")/uninstall.yaml" | kubectl apply -f -
if ! kubectl --namespace kube-system rollout status daemonset/fairlead-uninstall --timeout "$PATIENCE"; then
    kubectl --namespace kube-system get pods -l app.kubernetes.io/name=fairlead-uninstall -o wide >&2
    kubectl --namespace kube-system logs -l app.kubernetes.io/name=fairlead-uninstall -c remove --tail 1 --prefix --ignore-errors >&2 || true
    fail "Some nodes are not clean yet, and their pods go on trying. Run this again once the cause is gone."
fi
kubectl --namespace kube-system delete daemonset fairlead-uninstall --cascade=foreground
echo "Fairlead is removed."
