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
stage doctor 50 bin/detcheck doctor
grep '^GPU' "$results/doctor.txt" | tee -a "$results/summary.txt"
grep -q '^GPU 0' "$results/doctor.txt" || exit 2

family=$(sed -En 's/^ *tensor cores +(ampere|hopper)$/\1/p' "$results/doctor.txt" | head -1)
gpu_mib=$(sed -n 's/.* SMs, \([0-9]*\) MiB.*/\1/p' "$results/doctor.txt" | head -1)
free_mib=$(df -Pm "$scratch" | awk 'NR == 2 { print $4 }')

# All 32 layers take 14 GiB, on the disk and on the GPU. The simulator is a thousand times slower,
# so a rehearsal on it gets small shapes.
layers=32 divisor=1 work='1 512 1\n1 64 33\n32 64 17\n'
if [ "${gpu_mib:-0}" -lt 20000 ] || [ "$free_mib" -lt 16000 ]; then layers=8; fi
if grep -q SIMULATED "$results/doctor.txt"; then layers=2 divisor=64 work='1 8 1\n2 4 3\n'; fi

stage tests 160 env CK_RUN_SUITE=hardware bin/run-tests
stage tuned 40 bin/detcheck run scenarios/batch-size.yaml scenarios/tensor-parallel.yaml \
    --set engine.backend=cuda --set generate.max_tokens=8 --out "$results/reports"
stage matmul 45 bin/bench-kernels $divisor
stage checkpoint 60 bin/bench-checkpoint "$scratch" $layers $divisor

# shellcheck disable=SC2059 # its escapes are meant
printf "$work$work$work$work" >"$scratch/work"
engine() { # NAME KEY=VALUE...
    variant=$1
    shift
    stage "engine-$variant" 45 bin/bench-engine "$scratch" backend=cuda "$@" <"$scratch/work"
}
rm -f "$results"/engine-*.txt
engine cuda-cores
engine cuda-cores-unrecorded record=off
if [ -n "$family" ]; then
    engine tensor-cores tensor_cores="$family"
    engine tensor-cores-unrecorded tensor_cores="$family" record=off
fi
engine cublas numerics=tuned matmul=vendor

{
    echo && cat "$results/matmul.txt"
    printf '\nLlama 3 8B in bf16, with %d of its 32 layers and 1/%d of its widths:\n\n' $layers $divisor
    awk -f tokens-per-second.awk "$results"/engine-*.txt || status=1
} >>"$results/summary.txt"
exit $status
