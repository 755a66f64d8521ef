# After a report on TensorRT-LLM with Qwen: one prompt got two answers while four clients looped
# another prompt with a presence penalty. The reporter suspected matmul tiling, and had no evidence.
model: builtin:tiny-llama
engine: {dtype: fp16, numerics: tuned, matmul: own}
prompts: [请用一句话介绍深度学习。]
generate: {max_tokens: 256, top_k: 1, stop: ["<|im_end|>", "<|endoftext|>"]}
vary:
  traffic:
    - none
    - concurrency: 4
      prompts: [{text: 讲一个很长很长的故事，关于一座海边的小城。, generate: {max_tokens: 24, presence_penalty: 1.2}}]
expect: {axis: traffic, class: reordering, op: matmul, fix: {confirmed: true}}
