#!/bin/sh
# Usage: run-gpu-suite.sh [FOLDER]
# Checks and times the GPUs of this machine, and writes what it finds to FOLDER (default: results).
# Each stage has a time limit, and together they stay under ten minutes.
set -u

mkdir -p "${1:-results}" && results=$(cd "${1:-results}" && pwd) || exit 2
cd "$(dirname "$(readlink -f "$0")")" || exit 2
export LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$PWD/lib:${CUDA_HOME:-/usr/local/cuda}/lib64"
scratch=$(mktemp -d) || exit 2
trap 'rm -rf "$scratch"' EXIT

status=0
stage() { # NAME SECONDS COMMAND...
    name=$1
    shift
    start=$(date +%s)
    if timeout -k 2 "$@" >"$results/$name.txt" 2>&1; then outcome=passed; else outcome="FAILED ($?)" status=1; fi
    echo "$name: $outcome in $(($(date +%s) - start)) s" | tee -a "$results/summary.txt"
}

: >"$results/summary.txt"
nvidia-smi >"$results/nvidia-smi.txt" 2>&1
stage doctor 60 bin/detcheck doctor
grep '^GPU' "$results/doctor.txt" | tee -a "$results/summary.txt"
grep -q '^GPU 0' "$results/doctor.txt" || exit 2

# The simulator is a thousand times slower, so a rehearsal on it gets small shapes.
divisor=1 work='1 512 1\n1 64 33\n32 64 17\n'
if grep -q SIMULATED "$results/doctor.txt"; then divisor=64 work='2 8 3\n'; fi

stage tests 240 env CK_RUN_SUITE=hardware bin/run-tests
stage tuned 40 bin/detcheck run scenarios/batch-size.yaml scenarios/tensor-parallel.yaml \
    --set engine.backend=cuda --set generate.max_tokens=8 --out "$results/reports"
stage matmul 60 bin/bench-kernels $divisor
stage checkpoint 40 bin/bench-checkpoint "$scratch" 8 $divisor
# shellcheck disable=SC2059 # its escapes are meant
printf "$work$work$work" >"$scratch/work"
for variant in numerics=invariant record=off numerics=tuned; do
    stage "engine-$variant" 45 bin/bench-engine "$scratch" backend=cuda $variant <"$scratch/work"
done
exit $status
