# A small chat model in its own bf16, under tuned numerics: both batching and sharding change it.
model: HuggingFaceTB/SmolLM2-135M-Instruct
engine: {numerics: tuned}
prompts:
  - "<|im_start|>user\nWhat is deep learning?<|im_end|>\n<|im_start|>assistant\n"
  - Once upon a time, in a data centre far away,
generate: {max_tokens: 48}
vary:
  batch: [1, 8]
  tp: [1, 4]
  restarts: 2
expect: {verdict: diverged, axis: [batch, tp]}
