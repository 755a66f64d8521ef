# After a report on TGI with LLaMA, on 1 and on 8 GPUs: 50 or more concurrent requests gave several
# answers, and serial requests one.
model: builtin:tiny-llama
engine: {dtype: bf16, numerics: tuned, matmul: own}
prompts: [{text: What is deep learning?, copies: 52}]
generate: {max_tokens: 8}
each:
  tp: [1, 8]
vary:
  batch: [1, 50]
expect: {axis: batch, class: reordering, fix: {confirmed: true}, threshold: {exact: true}}
