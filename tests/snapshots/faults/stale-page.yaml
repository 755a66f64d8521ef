model: builtin:tiny-llama
engine: {matmul: own, faults: [stale-page]}
prompts: [What is deep learning?]
generate: {max_tokens: 4}
vary: {history: [zeros, nan], batch: [1, 4]}
diagnose: {fix: false, threshold: false, shrink: false}
