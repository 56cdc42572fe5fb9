#!/usr/bin/env bash
# Fails if two parts of proxy/src import each other, directly or in a ring, and otherwise prints them from the top down.
set -euo pipefail
cd "$(dirname "$0")/../proxy/src"

# A part is a folder or a file at the top. Each pair is a part and one that it names.
for file in $(find . -name '*.rs' ! -path ./lib.rs ! -path ./main.rs -printf '%P\n'); do
    part=${file%%[/.]*}
    # These forms would hide a part's name from the search below.
    up=$(tr -cd / <<<"${file%/mod.rs}" | sed 's|/|super::|g')
    if grep -nE "crate::[{*]|^(pub )?use ${up}super::" "$file" >&2; then
        echo "proxy/src/$file must name each part that it imports as crate::NAME" >&2
        exit 1
    fi
    { grep -oP '\bcrate::\K[a-z_]+' "$file" || true; } | sed "s/^/$part /"
done | sort -u | tsort | paste -sd ' '
