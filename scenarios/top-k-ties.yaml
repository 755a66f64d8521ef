# After the same thread: top_k=1 is not greedy. It draws among all tokens that tie for the top
# score, where argmax takes the lowest id. How often do scores tie? See the line "ties".
model: builtin:tiny-llama
engine: {batch: 16}
prompts: [{random: {length: 8, count: 16}}]
generate: {max_tokens: 96}
each:
  dtype: [fp32, fp16, bf16]
vary:
  generate.top_k: [none, 1]
expect: {axis: generate.top_k, class: sampling, tensor: token, fix: {confirmed: true}}
