# GPT-2 under invariant numerics: nothing about how it is served may change a bit.
model: openai-community/gpt2
engine: {dtype: fp32}
prompts:
  - The quickest way to find a bug is to
  - "Q: What is deep learning?\nA:"
generate: {max_tokens: 24}
vary:
  batch: [1, 8]
  tp: [1, 4]
  prefill_chunk: [whole, 7]
  restarts: 2
golden: ../golden/gpt2.json
