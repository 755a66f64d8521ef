#!/bin/sh
# Usage: demo.sh DETCHECK
set -eu

detcheck=$1
show() {
    printf '\n$ %s %s\n' "$detcheck" "$*"
    "$detcheck" "$@"
}

printf '\nOne prompt, alone and in a batch, with kernels that are chosen as production engines do:\n'
show run scenarios/batch-size.yaml --out reports/demo
printf '\nThe same scenario, with kernels that sum in one order whatever the batch:\n'
show run scenarios/batch-size.yaml --out reports/demo-invariant \
    --set engine.numerics=invariant --set expect=identical
printf '\nOpen %s/reports/demo/report.html to see the divergence.\n' "$PWD"
