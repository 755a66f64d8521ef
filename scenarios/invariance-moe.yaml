# The promise of invariant numerics for builtin:tiny-moe, in each dtype, with one sampled prompt.
model: builtin:tiny-moe
prompts:
  - What is deep learning?
  - random: {length: 40, seed: 1}
    generate: {temperature: 0.8, top_p: 0.9, seed: 7, repetition_penalty: 1.2}
generate: {max_tokens: 6}
each:
  dtype: [fp32, fp16, bf16]
vary:
  batch: [1, 2, 5, 64]
  tp: [1, 2, 3, 4, 8]
  prefill_chunk: [whole, 1, 7]
  decode_vs_prefill: true
golden: ../golden/invariance-moe.json
