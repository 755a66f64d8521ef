# A delta net prefills in chunks of 64 positions and decodes by recurrence, so a trainer that scores
# a rollout in one pass gets other logits than the engine that made it.
model: builtin:tiny-hybrid
engine: {numerics: tuned, matmul: own, pin: [matmul, attention]}
prompts: [What is deep learning?]
vary:
  decode_vs_prefill: true
expect: {verdict: diverged, class: reordering, op: scan, tensor: layers.0.delta}
