#!/bin/sh
# Usage: lint.sh VENV
# Every linter but clang-tidy, which make runs file by file.
set -eu

venv=$1
tracked() { git ls-files -z --cached --others --exclude-standard "$@"; }

tracked '*.c' '*.h' '*.cpp' '*.cu' '*.cuh' | xargs -0 clang-format --dry-run --Werror
tracked '*.sh' '*.bash' .ci/run tools/bundle/detcheck | xargs -0 shellcheck
if ! command -v actionlint >/dev/null && command -v micromamba >/dev/null; then
    prefix=$PWD/build/actionlint
    [ -d "$prefix" ] || micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge actionlint
    PATH=$PATH:$prefix/bin
fi
if command -v actionlint >/dev/null; then
    actionlint
else
    echo "Skipping the workflows: neither actionlint nor micromamba, which installs it, is here" >&2
fi
"$venv/bin/ruff" check --quiet
"$venv/bin/ruff" format --quiet --diff
"$venv/bin/mypy" tools engine harness probes packaging
tools/check-layers.sh
