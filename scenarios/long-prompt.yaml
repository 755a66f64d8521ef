# After a report on FasterTransformer with GPT-NeoX on 2 ranks: right up to 1,472 prompt tokens,
# and from 1,473 on the whole KV cache was wrong. Its cause was never found, so the mechanism here
# is our own: an index that overflows. Move it with --set 'engine.faults=[{long-prefill: 1200}]'.
model: builtin:tiny-neox
engine: {tp: 2, faults: [{long-prefill: 1472}]}
prompts: [{file: long-prompt.csv}]
generate: {max_tokens: 32}
each:
  dtype: [fp16, fp32]
vary:
  length: {from: 1024, to: 2000}
expect: {axis: length, class: bug, tensor: kv_cache, threshold: {good: 1472, bad: 1473}}
