#!/usr/bin/env bash
# Runs tests/kernel on Debian's kernels, in an emulated machine that has no network device.
# An argument keeps the tests whose names contain it, or any of its parts between commas: 5.10:: keeps one kernel's.
# --list names them.
set -euo pipefail
cd "$(dirname "$0")/.."

# Seconds for one boot with all its tests.
LIMIT=${KERNEL_TEST_LIMIT:-1800}
# With random addresses, the emulator would translate each program anew every time it starts.
FOR_SPEED='norandmaps mitigations=off init_on_alloc=0 tsc=reliable'

scripts/setup.sh build lab cluster
cargo build --locked --workspace
target=$(realpath "${CARGO_TARGET_DIR:-target}")
[[ " $* " == *' --list '* ]] && exec "$target/debug/kernel-tests" "$@"
folder=$target/kernel
root=$folder/root
mkdir -p "$folder"

job=$(mktemp -d "$folder/job.XXXXXX")
trap 'rm -rf "$job"' EXIT
# The guest caches what it reads, so a build during the run must not change its programs.
cp "$target/debug/kernel-tests" "$job"
cp "${LAB_BINARY:-$target/debug/fairlead}" "$job/fairlead"
{
    printf 'export %q\n' "PATH=$PATH:/usr/sbin" "KUBEBUILDER_ASSETS=${KUBEBUILDER_ASSETS:-}" "LAB_SLOWDOWN=${LAB_SLOWDOWN:-10}"
    # Kubernetes' programs start sooner when they collect less garbage.
    echo 'export GOGC=400'
    printf '%q ' exec "$job/kernel-tests" "$@"
} >"$job/run"

# Emulation works everywhere, while a nested KVM can hang the guest.
boot() {
    local kernel=$folder/${1%::*} module=apparmor share=local,security_model=none,readonly=on,multidevs=remap
    [[ $1 != *::selinux ]] || module=selinux
    : >"$job/status"
    LD_LIBRARY_PATH=$root/usr/lib/x86_64-linux-gnu QEMU_MODULE_DIR=$root/usr/lib/x86_64-linux-gnu/qemu \
        timeout --foreground "$LIMIT" nice -n 5 "$root/usr/bin/qemu-system-x86_64" \
        -L "$root/usr/share/qemu" -L "$root/usr/share/seabios" \
        -accel tcg -smp 1 -m 3G -nodefaults -nic none -display none -no-reboot \
        -serial stdio -serial "file:$job/status" \
        -virtfs "$share,mount_tag=host,path=/" -virtfs "$share,mount_tag=tools,path=$root" \
        -kernel "$kernel/vmlinuz" -initrd "$kernel/initramfs.cpio" \
        -append "console=ttyS0 quiet panic=-1 no_timer_check $FOR_SPEED security=$module fairlead.guest=$1 job=\"$job\"" \
        </dev/null | tee "$job/console" || true
    [[ $(tr -d '\r' <"$job/status") == 0 ]]
}

# What the last boot came to.
outcome() {
    if [[ ! -s $job/status ]]; then
        echo "FAILED. the guest crashed, or ran for more than KERNEL_TEST_LIMIT=$LIMIT seconds"
    elif ! tr -d '\r' <"$job/console" | grep -aoP '^test result: \K.* failed'; then
        echo "FAILED. the tests did not run to their end"
    fi
    tr -d '\r' <"$job/console" | grep -a "^    $1::" || true
}

# A test's name begins with its boot: the kernel's series, and the state that the machine must be in.
boots=$("$job/kernel-tests" --list "$@" | sed -nE 's/^([^:]+::[^:]+)::.*: test$/\1/p' | sort -uV)
[[ -n $boots ]] || { echo "no test matches: $*" >&2 && exit 2; }
for series in $(cut -d: -f1 <<<"$boots" | uniq); do
    flock "$folder" scripts/guest-files.sh "$folder" "$series"
done
status=0
for name in $boots; do
    SECONDS=0
    boot "$name" || status=1
    printf '%-16s %4d s  %s\n' "$name" "$SECONDS" "$(outcome "$name")" >>"$job/summary"
done
printf '\nSummary:\n'
cat "$job/summary"
exit $status
