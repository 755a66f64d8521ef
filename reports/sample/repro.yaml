# Written by detcheck. It shows a difference in the op matmul, and passes once that is gone.
name: batch-size-repro
model: builtin:tiny-llama
engine: {backend: cpu, dtype: bf16, numerics: tuned, matmul: own}
prompts:
- {ids: [87]}
generate: {max_tokens: 28}
vary:
  batch: [1, 2]
