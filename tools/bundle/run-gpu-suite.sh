#!/bin/sh
# Usage: run-gpu-suite.sh [FOLDER [STAGE]...]
# Checks and times the GPUs of this machine, and writes what it finds to FOLDER (default: results).
# After each stage, FOLDER/results.tar.gz has all of it. Each stage has a time limit, and together
# they stay under ten minutes.
set -u

all_stages="doctor matmul engine tests tuned torch sanitizer ncu"
folder=${1:-results}
[ $# -eq 0 ] || shift
for stage in "$@"; do
    case " $all_stages " in *" $stage "*) continue ;; esac
    echo "run-gpu-suite.sh: there is no stage '$stage'; there are: $all_stages" >&2
    exit 2
done
stages=${*:-$all_stages}

mkdir -p "$folder/outcomes" && results=$(cd "$folder" && pwd) || exit 2
here=$(dirname "$(readlink -f "$0")")
cd "$here" || exit 2
export PATH_BEFORE_BUNDLE="${LD_LIBRARY_PATH:-}" REAL_PYTHON="${DETCHECK_PYTHON:-python3}"
# shellcheck source=tools/bundle/libraries.sh
. ./libraries.sh
scratch=$(mktemp -d) || exit 2
trap 'rm -rf "$scratch"' EXIT

# From the folder alone, so that it also has the stages of earlier calls.
summarise() (
    cd "$results" || exit
    grep '^GPU' tensor-cores.txt
    cat outcomes/*
    for table in matmul.txt matmul-pytorch.txt; do
        [ ! -f $table ] || { echo && cat $table; }
    done
    [ ! -f engine-cuda-cores.txt ] || { echo && cat model.txt && awk -f "$here/tokens-per-second.awk" engine-*.txt; }
)

# The archive is replaced in one step, so whenever the machine goes away, there is a whole one.
record() { # NAME OUTCOME
    echo "$1: $2" | tee "$results/outcomes/$1"
    summarise >"$results/summary.txt"
    tar -C "$results" --exclude='./results.tar.gz*' -czf "$scratch/archive" . &&
        cp "$scratch/archive" "$results/results.tar.gz.new" &&
        mv "$results/results.tar.gz.new" "$results/results.tar.gz" || status=1
}

run() { # NAME SECONDS COMMAND...
    name=$1 limit=$(($2 * patience))
    shift 2
    start=$(date +%s)
    timeout -k 2 $limit "$@" >"$results/$name.txt" 2>&1
    case $? in
    0) outcome=passed ;;
    124) outcome="FAILED (out of time)" status=1 ;;
    *) outcome="FAILED ($?)" status=1 ;;
    esac
    record "$name" "$outcome in $(($(date +%s) - start)) s"
}

status=0 patience=1
nvidia-smi >"$results/nvidia-smi.txt" 2>&1
run tensor-cores 20 bin/detcheck doctor --only tensor-cores --save "$results/tensor-cores.safetensors"
found() { sed -En "s/$1/\1/p" "$results/tensor-cores.txt" | head -1; }
grep '^GPU' "$results/tensor-cores.txt"
grep -q '^GPU 0' "$results/tensor-cores.txt" || exit 2
family=$(found '^ *tensor cores +(ampere|hopper)$')
cublas=$(found '^ *vendor +(cuBLASLt [0-9].*)')
gpu_mib=$(found '.* SMs, ([0-9]+) MiB.*')
simulated=$(found '.*(SIMULATED).*')

# All 32 layers take 14 GiB. The stage `doctor` does the work of the test `doctor_passes`.
layers=32 divisor=1 work='1 64 33\n32 64 17\n1 2000 33\n1 512 1\n1 2000 1\n' n_tokens=8 sanitized=gpu
wide_heads=true
tests="!(doctor_passes)"
[ -n "$cublas" ] || tests="!(doctor_passes|cublas_*|nccl_*)"
[ "${gpu_mib:-0}" -ge 20000 ] || layers=8
# The simulator is a thousand times slower, so a rehearsal on it gets little work and more time.
if [ -n "$simulated" ]; then
    patience=20 layers=1 divisor=64 work='2 2 2\n' n_tokens=1 sanitized=tensor-cores tests='auto_takes_*'
    wide_heads=false
fi
# shellcheck disable=SC2059 # its escapes are meant
printf "$work$work$work$work" >"$scratch/work"

# Prints the program's path. NVIDIA's tools cannot attach to the simulator, so there it must be named.
locate() { # NAMED_PATH PROGRAM
    if [ -n "$1" ] || [ -n "$simulated" ]; then
        command -v "$1"
    else
        command -v "$2" || command -v "${CUDA_HOME:-/usr/local/cuda}/bin/$2"
    fi
}

engine() { # NAME KEY=VALUE...
    variant=$1
    shift
    run "engine-$variant" 35 bin/bench-engine "random:$layers/$divisor" backend=cuda "$@" <"$scratch/work"
}

time_engines() {
    rm -f "$results"/engine-*.txt "$results"/outcomes/engine-*
    printf 'Llama 3 8B in bf16, with %d of its 32 layers and 1/%d of its widths:\n\n' \
        $layers $divisor >"$results/model.txt"
    engine cuda-cores cuda_graphs=true
    engine cuda-cores-unrecorded cuda_graphs=true record=off
    if [ -n "$family" ]; then
        set -- cuda_graphs=true tensor_cores="$family" tensor_core_attention=$wide_heads
        engine tensor-cores "$@"
        engine tensor-cores-unrecorded "$@" record=off
    else
        record engine-tensor-cores "skipped: they are of no family that detcheck knows"
    fi
    if [ -n "$cublas" ]; then
        engine cublas numerics=tuned matmul=vendor
    else
        record engine-cublas "skipped: there is no cuBLASLt"
    fi
}

# Every run is a process, which takes a second to start on a GPU, so these search for nothing.
tuned() { # SCENARIO SECONDS VARY DIAGNOSE
    run "tuned-$1" "$2" bin/detcheck run "scenarios/$1.yaml" --set engine.backend=cuda \
        --set generate.max_tokens=$n_tokens --set "vary=$3" --set "diagnose=$4" \
        --out "$results/reports/$1"
}

# PyTorch must find its own CUDA libraries, and Python its own OpenSSL.
python=$scratch/python
cat >"$python" <<'END'
#!/bin/sh
LD_LIBRARY_PATH=$PATH_BEFORE_BUNDLE exec "$REAL_PYTHON" "$@"
END
chmod +x "$python"

has_torch() { "$python" -c 'import importlib.util as u; exit(not u.find_spec("torch"))' 2>/dev/null; }

for stage in $stages; do
    case $stage in
    doctor) run doctor 50 bin/detcheck doctor ;;
    matmul)
        run matmul 20 bin/bench-kernels $((divisor > 1 ? 128 : 1))
        if [ -z "$simulated" ] && has_torch; then
            run matmul-pytorch 20 "$python" torch_matmul.py
        else
            record matmul-pytorch "skipped: it needs torch and a real GPU"
        fi
        ;;
    engine) time_engines ;;
    tests)
        [ -n "$cublas" ] || record tests-cublas-nccl "skipped: there is no cuBLASLt"
        run tests 120 env CK_RUN_SUITE=hardware TESTS="$tests" TEST_LINES=1 bin/run-tests
        ;;
    tuned)
        tuned batch-size 25 '{batch: [1, 4]}' '{fix: false, threshold: false, shrink: false}'
        tuned tensor-parallel 15 '{tp: [1, 2]}' false
        ;;
    torch)
        if [ -n "$simulated" ] && [ -z "${DETCHECK_PYTHON:-}" ]; then
            record torch "skipped: PyTorch cannot use the simulator"
        elif has_torch; then
            run torch 50 env DETCHECK_PYTHON="$python" bin/detcheck run torch.yaml \
                ${simulated:+--set torch.device=cpu} --out "$results/reports/torch"
        else
            record torch "skipped: $REAL_PYTHON has no torch"
        fi
        ;;
    sanitizer)
        # Kernels are looked up in one module after another, and each miss is an error of the API.
        if tool=$(locate "${COMPUTE_SANITIZER:-}" compute-sanitizer); then
            for check in memcheck racecheck; do
                run "sanitizer-$check" 30 "$tool" --tool $check --report-api-errors no \
                    --error-exitcode 3 bin/detcheck doctor --only $sanitized
            done
        else
            record sanitizer "skipped: there is no compute-sanitizer"
        fi
        ;;
    ncu)
        if tool=$(locate "${NCU:-}" ncu); then
            sed -n '1s/ [0-9]*$/ 2/p; 4p' "$scratch/work" >"$scratch/profiled"
            busy=throughput.avg.pct_of_peak_sustained_elapsed
            run ncu 30 "$tool" --csv --clock-control none \
                --metrics "gpu__time_duration.sum,sm__$busy,dram__$busy" \
                bin/bench-engine "random:1/$divisor" backend=cuda ${family:+tensor_cores=$family} <"$scratch/profiled"
        else
            record ncu "skipped: there is no ncu"
        fi
        ;;
    esac
done
echo "The results are in $results/results.tar.gz"
exit $status
