#!/bin/sh
# Usage: check.sh BUILD
# Runs the aarch64 build under qemu-user: the table of op calls on the NEON kernels, and the
# scenarios whose goldens were made on x86.
set -eu

build=$1
export QEMU_LD_PREFIX="$build/root"
detcheck() { qemu-aarch64 -cpu cortex-a72 "$build/detcheck-under-qemu" "$@"; }

detcheck doctor >"$build/doctor.txt" 2>&1 &
doctor=$!
status=0
for name in invariance invariance-moe invariance-neox invariance-hybrid invariance-fp4 tensor-cores tensor-core-attention; do
    detcheck run "scenarios/$name.yaml" --out "$build/reports/$name" --set engine.isa=neon \
        --set engine.threads=1 --set engine.batch=2 --set engine.tp=3 --set vary=null \
        >"$build/$name.txt" 2>&1 || status=1
    if grep -q '^golden .*match' "$build/$name.txt"; then
        echo "aarch64: $name matches its golden"
    else
        cat "$build/$name.txt" && status=1
    fi
done
if ! wait $doctor || ! grep 'neon .* passed$' "$build/doctor.txt"; then
    cat "$build/doctor.txt" && status=1
fi
exit $status
