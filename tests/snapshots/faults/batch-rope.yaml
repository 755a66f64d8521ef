model: builtin:tiny-llama
engine: {matmul: own, faults: [batch-rope]}
prompts: [What is deep learning?]
generate: {max_tokens: 8}
vary: {traffic: [none, {prompts: [{random: {length: 100}}], concurrency: 4}]}
diagnose: {fix: false, threshold: false, shrink: false}
