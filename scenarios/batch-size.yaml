# The same prompt, alone and in a batch, with the kernel choices of a production engine.
model: builtin:tiny-llama
engine: {dtype: bf16, numerics: tuned, matmul: own}
prompts: [What is deep learning?]
generate: {max_tokens: 48}
vary:
  batch: [1, 4, 16]
expect: {verdict: diverged, axis: batch}
