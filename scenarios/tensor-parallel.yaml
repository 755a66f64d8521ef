# Row-parallel layers end in an all-reduce, whose sum depends on the number of ranks.
model: builtin:tiny-llama
engine: {dtype: fp16, numerics: tuned, matmul: own}
prompts: [What is deep learning?]
vary:
  tp: [1, 2, 4]
expect: {verdict: diverged, axis: tp, op: allreduce, tensor: layers.0.attn_out}
