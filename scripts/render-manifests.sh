#!/usr/bin/env bash
# Renders the plain manifests from the chart, into the folder $1.
set -euo pipefail
out=$(realpath "$1")
cd "$(dirname "$0")/.."
export PATH="$PATH:$PWD/.lab/bin"

render() {
    echo "# Rendered from deploy/chart by \`make manifests\`. Before you apply it, replace each name that ends in .example."
    helm template fairlead deploy/chart --namespace kube-system --set apiServer.host=api-server.example "$@" |
        sed -e '/^# Source:/d' -e '/^$/d'
}

render >"$out/fairlead.yaml"
render --set debug.nodeName=node.example,debug.anonymous=true --show-only templates/debug-pod.yaml >"$out/debug-pod.yaml"
