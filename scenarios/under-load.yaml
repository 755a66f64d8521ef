# One prompt, completed 1,000 times under random load. Tuned numerics give many answers; with
# --set engine.numerics=invariant --set expect=identical there is one.
model: HuggingFaceTB/SmolLM2-135M-Instruct
engine: {numerics: tuned, batch: 24, prefill_chunk: 32}
prompts:
  - messages: [{role: user, content: Tell me about Richard Feynman}]
    copies: 1000
generate: {max_tokens: 32}
vary:
  traffic: [{concurrency: 12, arrivals: random}]
# This counts the answers. A diagnosis would take 17 times as long; smollm2.yaml has one.
diagnose: false
expect: diverged
