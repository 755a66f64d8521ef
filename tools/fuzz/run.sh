#!/bin/sh
# Usage: run.sh BUILD SECONDS TARGET
# Fuzzes one target in BUILD/fuzz/TARGET, where its corpus grows from run to run and where the input
# of a finding is left.
set -eu

root=$PWD
build=$(realpath "$1")
seconds=$2
target=$3
formats=$root/tests/formats
seeds=$root/tools/fuzz/seeds
fuzzer=$build/fuzz/run-fuzzer
mkdir -p "$build/fuzz/$target/corpus"
cd "$build/fuzz/$target"
cp -r "$formats"/* .

# One seed for each line.
lines_of() { split -l 1 "$seeds/$1" "corpus/$1-"; }

case $target in
scenario) cp "$root"/scenarios/*.yaml "$root"/harness/cli/starters/*.yaml corpus && lines_of scenarios.txt ;;
prompts | options | about | cgroup) lines_of "$target.txt" && cp "$seeds/$target.txt" corpus ;;
hub) cp "$seeds/hub.txt" corpus ;;
wire | log) cp "$seeds/output.txt" corpus ;;
quantised | probe | job | reference) lines_of "$target.jsonl" ;;
tiktoken) cp "$seeds/qwen.tiktoken" corpus ;;
history) cp history-*.json corpus ;;
json) lines_of rollouts.jsonl && lines_of prompts.txt ;;
safetensors | trace) cp trace-1.safetensors corpus ;;
gguf) cp "$seeds"/*.gguf corpus ;;
config | recording) FUZZ_TARGET=$target "$fuzzer" "$formats/result-1.json" 2>log ;;
tokenizer) lines_of tokenizers.jsonl ;;
golden) cp golden-1.json corpus ;;
tuning) # it must name this processor
    "$build/detcheck" run tuning.yaml --set engine.autotune=true --out out \
        --set 'engine.tuning={export: corpus/here.json}' >log
    ;;
reply) lines_of replies.jsonl ;;
rollouts) lines_of rollouts.jsonl && cp "$seeds/rollouts.jsonl" corpus ;;
result)
    for i in 1 2; do
        "$build/detcheck" run "$root/scenarios/batch-size.yaml" --set generate.max_tokens=3 \
            --set diagnose=false --shard "$i/2" --out "shard-$i" >log
    done
    cp result-1.json shard-1/result.json corpus
    ;;
order)
    fuzzer=$build/fuzz/run-order
    rm -rf recordings && mkdir recordings
    # shellcheck disable=SC2016 # split sets FILE
    split -l 1 --filter 'tr ";" "\n" >"$FILE"' "$seeds/orders.txt" corpus/orders-
    ;;
ptx) fuzzer=$build/fuzz/run-ptx && cp "$seeds/kernel.ptx" corpus ;;
*) echo "There is no fuzz target '$target'" >&2 && exit 2 ;;
esac

# Messages would start Python for each input.
if FUZZ_TARGET=$target DETCHECK_PYTHON=false "$fuzzer" corpus -max_total_time="$seconds" \
    -timeout=25 -rss_limit_mb=4096 -max_len=65536 -print_final_stats=1 2>log; then
    echo "$target: $(sed -n 's/^stat::number_of_executed_units: *//p' log) inputs, no finding"
else
    grep -v '^#[0-9]' log | tail -n 60 >&2
    echo "$target: a finding; see $PWD" >&2
    exit 1
fi
