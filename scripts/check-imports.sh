#!/usr/bin/env bash
# Fails if two parts of proxy/src import each other, directly or in a ring, and otherwise prints them from the top down.
set -euo pipefail
cd "$(dirname "$0")/../proxy/src"

# A part is a folder or a file at the top. Each line is a part and one that it names.
imports() {
    local file name up
    while read -r file; do
        up=$(tr -cd / <<<"${file%/mod.rs}" | sed 's|/|super::|g')
        for name in $(grep -oP "\bcrate::\K\w*.|^(pub )?use \K${up}super::" "$file"); do
            if [[ -e ${name%?} || -e ${name%?}.rs ]]; then
                echo "${file%%[/.]*} ${name%?}"
            elif ! grep -q "fn ${name%?}[(<]" lib.rs; then
                echo "proxy/src/$file hides what it imports behind \"$name\"; write crate::PART for each part" >&2
                return 1
            fi
        done
    done < <(find . -name '*.rs' ! -path ./lib.rs ! -path ./main.rs -printf '%P\n')
}
imports | sort -u | tsort | paste -sd ' '
