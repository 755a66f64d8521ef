# The promise of invariant numerics, in each dtype. The prompts end on both sides of a KV page (16)
# and of an attention segment (256). The golden holds on every compiler, CPU and GPU.
model: builtin:tiny-llama
prompts:
  - What is deep learning?
  - random: {length: 14, seed: 1}
  - random: {length: 253, seed: 2}
generate: {max_tokens: 6}
each:
  dtype: [fp32, fp16, bf16]
vary:
  batch: [1, 2, 5, 64]
  tp: [1, 2, 3, 4, 8]
  prefill_chunk: [whole, 1, 7]
  restarts: 2
  repeats: 2
golden: ../golden/invariance.json
