model: builtin:tiny-moe
engine: {backend: cpu, threads: 1, faults: [{batch-rope: 8}]}
prompts: [Hi]
generate: {max_tokens: 2}
vary:
  tp: [1, 2]
  traffic: [none, {prompts: [{random: {length: 12}}], concurrency: 2}]
