model: builtin:tiny-llama
engine: {matmul: own, faults: [lse-layout]}
prompts: [{random: {length: 50}}]
generate: {max_tokens: 8}
vary: {batch: [1, 4]}
diagnose: {fix: false, threshold: false, shrink: false}
