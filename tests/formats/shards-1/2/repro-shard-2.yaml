# Written by detcheck. It shows a bug in the op rope, and passes once that is gone.
name: shards-repro
model: builtin:tiny-moe
engine: {backend: cpu, dtype: bf16, threads: 1, faults: [{batch-rope: 8}]}
prompts:
- {ids: [72, 105]}
generate: {max_tokens: 1}
vary:
  traffic: [none, {concurrency: 1, arrivals: staggered, seed: 0, prompts: [{ids: [111, 94, 23, 6,
            187, 161, 190, 222, 169, 121, 144, 55]}]}]
audit: true
