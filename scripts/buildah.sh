#!/bin/sh
# buildah, with its storage in the folder $1. With chroot isolation it makes no bridge and no firewall rule on this machine.
work=$1
shift
exec "$(dirname "$0")/as-root.sh" env BUILDAH_ISOLATION=chroot buildah --root "$work/storage" --runroot "$work/run" "$@"
