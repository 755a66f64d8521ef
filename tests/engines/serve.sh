#!/bin/sh
# Usage: serve.sh FOLDER NAME MODEL PORT [ARGUMENT]...
# Starts a server that install.sh put in FOLDER, with its telemetry off. Run it in a network namespace
# that has only loopback: SGLang's torch store listens on every address, whatever --host says.
set -eu

top=$(realpath "$1") name=$2 model=$3 port=$4
shift 4
export HOME="$top/home" HF_HUB_OFFLINE=1 HF_HUB_DISABLE_TELEMETRY=1 DO_NOT_TRACK=1 OTEL_SDK_DISABLED=true
export OMP_NUM_THREADS=1 GLOO_SOCKET_IFNAME=lo MASTER_ADDR=127.0.0.1 HOST_IP=127.0.0.1
mkdir -p "$HOME"

# With only AVX2, torch's bf16 matmul gives the same bits in any batch, which leaves nothing to find.
dtype=float32
! grep -q avx512f /proc/cpuinfo || dtype=bfloat16

case $name in
vllm)
    export VLLM_HOST_IP=127.0.0.1 VLLM_LOOPBACK_IP=127.0.0.1 VLLM_NO_USAGE_STATS=1 RAY_USAGE_STATS_ENABLED=0
    export VLLM_TARGET_DEVICE=cpu VLLM_CPU_CI_ENV=1 VLLM_CPU_OMP_THREADS_BIND=nobind
    export VLLM_ENABLE_V1_MULTIPROCESSING=0 TORCHDYNAMO_DISABLE=1
    exec "$top/vllm/bin/python" -m vllm.entrypoints.cli.main serve "$model" --host 127.0.0.1 --port "$port" \
        --dtype "$dtype" --enforce-eager --max-model-len 1024 --max-num-seqs 16 \
        --gpu-memory-utilization 0.1 --kv-cache-memory-bytes 200000000 "$@"
    ;;
sglang)
    export SGLANG_HOST_IP=127.0.0.1 SGLANG_USE_CPU_ENGINE=1 PATH="$top/sglang/bin:$PATH"
    exec python -m sglang.launch_server --model-path "$model" --host 127.0.0.1 --port "$port" --device cpu \
        --dtype "$dtype" --attention-backend torch_native --sampling-backend pytorch --grammar-backend none \
        --disable-overlap-schedule --context-length 1024 --max-running-requests 16 --max-total-tokens 4096 "$@"
    ;;
llama.cpp)
    exec "$top/llama.cpp/bin/llama-server" --model "$model" --host 127.0.0.1 --port "$port" --threads 1 "$@"
    ;;
ollama) # MODEL is the folder of its models
    export OLLAMA_HOST="127.0.0.1:$port" OLLAMA_MODELS="$model" OLLAMA_NO_CLOUD=1
    exec "$top/ollama/bin/ollama" serve "$@"
    ;;
triton) # MODEL is its repository
    export PYTHONHOME="$top/triton" LD_LIBRARY_PATH="$top/triton/lib"
    exec "$top/triton/server/bin/tritonserver" --model-repository "$model" --http-address 127.0.0.1 \
        --http-port "$port" --allow-grpc false --allow-metrics false \
        --backend-directory "$top/triton/server/backends" "$@"
    ;;
esac
echo "serve.sh: there is no server $name" >&2
exit 2
