model: builtin:tiny-moe
engine: {matmul: own, faults: [gate-overread]}
prompts: [What is deep learning?]
generate: {max_tokens: 8}
vary: {repeats: 3, batch: [1, 4]}
diagnose: {fix: false, threshold: false, shrink: false}
