# With attention on tensor cores too, a row's bits still depend on that row alone. Here the CPU
# imitates both families. To hold an H100 to the same golden:
#   --set engine.backend=cuda --set each.tensor_cores=hopper
model: builtin:tiny-llama
engine: {backend: cpu, tensor_core_attention: true}
prompts:
  - What is deep learning?
  - random: {length: 70, seed: 1}
generate: {max_tokens: 4}
each:
  tensor_cores: [ampere, hopper]
  dtype: [fp16, bf16]
vary:
  batch: [1, 5]
  tp: [1, 3]
  prefill_chunk: [whole, 1, 7]
  decode_vs_prefill: true
golden: ../golden/tensor-core-attention.json
