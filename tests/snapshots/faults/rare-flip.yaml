model: builtin:tiny-llama
engine: {matmul: own, faults: [rare-flip]}
prompts: [Hi]
generate: {max_tokens: 1}
vary: {repeats: 1000, tp: [1, 2]}
diagnose: {fix: false, threshold: false, shrink: false}
