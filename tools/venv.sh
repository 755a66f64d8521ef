#!/bin/sh
# Usage: venv.sh FOLDER REQUIREMENTS...
# Makes a Python environment, and installs each list of requirements unless it is there already.
set -eu

venv=$1
shift
[ -x "$venv/bin/pip" ] || python3 -m venv "$venv"
for requirements; do
    stamp="$venv/installed-$(basename "$requirements")"
    cmp -s "$requirements" "$stamp" && continue
    echo "Installing with pip into $venv: $(grep -v '^#' "$requirements" | xargs)"
    "$venv/bin/pip" install --quiet --requirement "$requirements"
    cp "$requirements" "$stamp"
done
