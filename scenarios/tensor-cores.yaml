# Matmuls on tensor cores are as invariant as those on CUDA cores, with bits of their own for each
# family of GPUs. Here the CPU imitates both. To hold an H100 to the same golden:
#   --set engine.backend=cuda --set each.tensor_cores=hopper
model: builtin:tiny-moe
engine: {backend: cpu}
prompts:
  - What is deep learning?
  - random: {length: 100, seed: 1}
generate: {max_tokens: 6}
each:
  tensor_cores: [ampere, hopper]
  dtype: [fp16, bf16]
vary:
  batch: [1, 5, 64]
  tp: [1, 3, 8]
  prefill_chunk: [whole, 1, 7]
  decode_vs_prefill: true
golden: ../golden/tensor-cores.json
