# This fp8 checkpoint asks for one activation scale over the whole batch, so a row's rounding depends
# on its neighbours' values, even where no sum changes its order.
model: builtin:tiny-fp8
engine: {numerics: tuned, matmul: own, pin: [matmul, attention, norm, moe]}
prompts: [What is deep learning?, Why is the sky blue?]
generate: {max_tokens: 12}
vary:
  batch: [1, 2]
expect: diverged
