# The promise of invariant numerics for a model with recurrent states: neither chunks, nor cache hits,
# nor preemption, nor drafts change a bit.
model: builtin:tiny-hybrid
engine: {batch: 2}
prompts:
  - What is deep learning?
  - random: {length: 40, seed: 1, count: 2, shared_prefix: 33}
    generate: {temperature: 0.8, top_p: 0.9, seed: 7, repetition_penalty: 1.2}
generate: {max_tokens: 12}
each:
  dtype: [fp32, fp16, bf16]
vary:
  batch: [2, 5]
  tp: [1, 2, 8]
  prefill_chunk: [whole, 1, 7]
  prefix_cache: [false, true]
  kv_blocks: [auto, 5]
  speculate: [0, 3]
  decode_vs_prefill: true
golden: ../golden/invariance-hybrid.json
