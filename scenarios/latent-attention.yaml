# DeepSeek's latent attention and grouped routing give the same bits over batch, ranks, chunks and
# drafts. With --set engine.numerics=tuned they do not, and each cause is named.
model: builtin:tiny-deepseek
prompts: [What is deep learning?, {random: {length: 70}}]
generate: {max_tokens: 16}
vary:
  batch: [1, 4]
  tp: [1, 4]
  prefill_chunk: [whole, 7]
  speculate: [0, 3]
