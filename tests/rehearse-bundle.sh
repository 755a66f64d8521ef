#!/bin/sh
# Usage: rehearse-bundle.sh BUILD
# Unpacks the bundle as a user would, and runs its GPU suite on the simulator.
set -eu

build=$(cd "$1" && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
tar xzf "$build/detcheck-bundle.tar.gz"
unset CUDA_VISIBLE_DEVICES DETCHECK_PYTHON

fail() {
    tail -n 30 ./*/*.txt >&2
    echo "rehearse-bundle.sh: $1" >&2
    exit 1
}

# Runs the suite, and unpacks its archive into `got`.
suite() { # STATUS ARGUMENT...
    wanted=$1 status=0
    shift
    detcheck-bundle/run-gpu-suite.sh "$@" || status=$?
    [ $status = "$wanted" ] || fail "the exit status is $status, not $wanted"
    rm -rf got && mkdir got && tar -C got -xzf "$1/results.tar.gz"
}

has() { # FILE PATTERN
    grep -Eq "$2" "got/$1" || fail "the archive's $1 lacks '$2'"
}

# Stands in for NVIDIA's tools: it runs the program that follows their options.
cat >tool <<'END'
#!/bin/sh
while [ "${1#bin/}" = "$1" ]; do shift; done
exec "$@"
END
chmod +x tool

# The libraries are where only pip would put them, and a toolkit's real ones are out of reach.
mkdir -p driver site/nvidia/cublas/lib site/nvidia/nccl/lib
cp "$build"/gpusim/libcuda.so.1 driver
cp "$build"/gpusim/libcublasLt.so.* site/nvidia/cublas/lib
cp "$build"/gpusim/libnccl.so.2 site/nvidia/nccl/lib
export LD_LIBRARY_PATH="$PWD/driver" PYTHONPATH="$PWD/site" CUDA_HOME="$PWD/none"
export GPUSIM_DEVICES=1 GPUSIM_CAPABILITY=90 COMPUTE_SANITIZER="$PWD/tool" NCU="$PWD/tool"

echo "== Every stage"
suite 0 whole
for stage in tensor-cores doctor matmul engine-cuda-cores engine-cuda-cores-unrecorded \
    engine-tensor-cores engine-tensor-cores-unrecorded engine-cublas tests tuned-batch-size \
    tuned-tensor-parallel sanitizer-memcheck sanitizer-racecheck ncu; do
    has summary.txt "^$stage: passed"
done
has summary.txt '^torch: skipped'
has summary.txt '^\| down .* vendor \|'
has summary.txt '^\| decode, batch 2 after 2 tokens \| cublas \|'
has doctor.txt 'no collective is tested'
has tests.txt '^passed +auto_takes_the_gpu'
has tensor-cores.safetensors 0/mma.sync/bf16/zeros/d
has reports/batch-size/result.json reordering

echo "== A stage that fails keeps the earlier results, and the next stage runs"
COMPUTE_SANITIZER=false
suite 1 whole sanitizer ncu
has summary.txt '^sanitizer-memcheck: FAILED \(1\)'
has summary.txt '^doctor: passed'
has summary.txt '^\| decode, batch 2 after 2 tokens \| cublas \|'

echo "== A suite that is killed leaves an archive of the stages before"
cat >killer <<'END'
#!/bin/sh
read -r _ _ _ suite _ <"/proc/$PPID/stat"
kill -9 "$suite"
END
chmod +x killer
COMPUTE_SANITIZER=$PWD/killer
export TMPDIR="$PWD"
suite 137 killed ncu sanitizer
has summary.txt '^ncu: passed'

echo "== Without cuBLASLt, and after a failed first stage, the matmuls are still timed"
for library in site/nvidia/cublas/lib/* site/nvidia/cublas/lib/libcublasLt.so.12; do echo broken >"$library"; done
export GPUSIM_FAULT=mma:flushed-sum
suite 1 bare matmul
has summary.txt '^tensor-cores: FAILED'
has summary.txt '^matmul: passed'
has matmul.txt 'without the vendor: cuBLASLt cannot be opened'
has matmul.txt '^\| down .* mma.sync \|'
echo "The GPU suite runs on the simulator."
