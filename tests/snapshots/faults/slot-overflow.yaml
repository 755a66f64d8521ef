model: builtin:tiny-neox
engine: {prefix_cache: true, matmul: own, faults: [slot-overflow]}
prompts: [What is deep learning?]
generate: {max_tokens: 4}
vary:
  history: [zeros, {memory: zeros, after: [{random: {length: 140, count: 4}}]}]
  batch: [1, 4]
diagnose: {fix: false, threshold: false, shrink: false}
