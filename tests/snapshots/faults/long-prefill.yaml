model: builtin:tiny-neox
engine: {matmul: own, faults: [{long-prefill: 90}]}
prompts: [{random: {length: 100}}]
generate: {max_tokens: 2}
vary: {length: [40, 100]}
diagnose: {fix: false, threshold: false, shrink: false}
