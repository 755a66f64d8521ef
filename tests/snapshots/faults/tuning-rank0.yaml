model: builtin:tiny-moe
engine: {tp: 2, autotune: true, matmul: own, faults: [tuning-rank0]}
prompts: [What is deep learning?]
generate: {max_tokens: 4}
vary:
  tuning: [{clock: 1, export: "${report}/tuning.json"}, {import: "${report}/tuning.json"}]
diagnose: {fix: false, threshold: false, shrink: false}
