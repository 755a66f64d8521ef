# Random mixes of arrivals, chunks, cache hits, preemptions and cancellations change no bit under
# invariant numerics. Try other models with --set model=..., and replay one mix with
# --set vary.schedules=[17].
model: builtin:tiny-llama
prompts:
  - random: {length: 50, seed: 1, count: 2, shared_prefix: 35}
  - text: What is deep learning?
    generate: {temperature: 0.9, top_k: 20, top_p: 0.95, seed: 3}
  - text: Tell me a story.
    generate: {presence_penalty: 0.5, frequency_penalty: 0.2, stop: [ab, q]}
generate: {max_tokens: 16}
vary:
  schedules: 1000
