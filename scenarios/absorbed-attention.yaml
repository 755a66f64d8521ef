# Latent attention expands its keys and values in a prefill, and in decoding absorbs their weights
# into the queries instead. The two round different tensors.
model: builtin:tiny-deepseek
engine: {numerics: tuned, matmul: own, pin: [matmul, moe]}
prompts: [What is deep learning?]
vary:
  decode_vs_prefill: true
expect: {verdict: diverged, class: reordering, op: attention, tensor: layers.0.attn}
