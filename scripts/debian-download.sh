#!/usr/bin/env bash
# Downloads packages of the Debian release $1 into the folder $2, through an apt with sources and state of its own, so
# that the machine's learns nothing of another release. DEBIAN_KEYRING and DEBIAN_MIRROR replace the usual ones.
set -euo pipefail
suite=$1
folder=$(realpath -m "$2")
own_mirror() {
    # shellcheck disable=SC1091,SC2016
    . /etc/os-release && [[ $ID == debian ]] &&
        apt-get indextargets --no-release-info --format '$(REPO_URI)' "Release: $VERSION_CODENAME" | sed -n 1p | grep .
}
if ! mirror=${DEBIAN_MIRROR:-$(own_mirror)}; then
    echo "apt knows no Debian mirror here; set DEBIAN_MIRROR to the address of one" >&2
    exit 1
fi
keyring=${DEBIAN_KEYRING:-/usr/share/keyrings/debian-archive-keyring.gpg}

apt=$(mktemp -d)
trap 'rm -rf "$apt"' EXIT
mkdir -p "$folder" "$apt"/{lists/partial,none}
echo "deb [arch=$(dpkg --print-architecture) target=Packages signed-by=$keyring] $mirror $suite main" >"$apt/sources.list"
cat >"$apt/apt.conf" <<END
Dir::Etc { SourceList "$apt/sources.list"; SourceParts "$apt/none"; PreferencesParts "$apt/none"; };
Dir::State { Lists "$apt/lists"; Status "/dev/null"; };
Dir::Cache "$apt";
APT::Default-Release "";
APT::Sandbox::User "$(id -un)";
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
END
if ! apt-get -c "$apt/apt.conf" update -qq --error-on=any; then
    echo "cannot read Debian $suite at $mirror; set DEBIAN_MIRROR to one that has it, such as an archive of old releases" >&2
    exit 1
fi
cd "$folder"
apt-get -c "$apt/apt.conf" download -qq "${@:3}"
