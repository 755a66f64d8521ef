# Each rank adds the results of its own experts, and an all-reduce adds those sums. So a row's sum
# depends on which of its experts share a rank.
model: builtin:tiny-oss
engine: {numerics: tuned, matmul: own, pin: [allreduce], expert_parallel: true}
prompts: [What is deep learning?]
vary:
  tp: [1, 2, 4]
expect: {verdict: diverged, axis: tp, class: reordering, op: moe, tensor: layers.0.experts}
