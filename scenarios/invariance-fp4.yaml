# The promise of invariant numerics for a quantised model: fp4 weights and activations, and an fp8
# cache.
model: builtin:tiny-fp4
engine: {batch: 2, kv_dtype: fp8}
prompts:
  - What is deep learning?
  - random: {length: 40, seed: 1, count: 2, shared_prefix: 33}
generate: {max_tokens: 12}
each:
  dtype: [fp32, fp16, bf16]
vary:
  batch: [2, 5]
  tp: [1, 3, 8]
  prefill_chunk: [whole, 1, 7]
  prefix_cache: [false, true]
  decode_vs_prefill: true
golden: ../golden/invariance-fp4.json
