# A trainer scores, in one prefill, the tokens that a sampler decoded one by one.
model: builtin:tiny-moe
engine: {numerics: tuned, matmul: own}
prompts: [What is deep learning?]
generate: {max_tokens: 48, temperature: 1, seed: 1}
vary:
  decode_vs_prefill: true
expect: {verdict: diverged, axis: decode_vs_prefill}
