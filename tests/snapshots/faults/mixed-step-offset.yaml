model: builtin:tiny-llama
engine: {matmul: own, faults: [mixed-step-offset]}
prompts: [What is deep learning?]
generate: {max_tokens: 8}
vary: {traffic: [none, {concurrency: 3, arrivals: staggered}]}
diagnose: {fix: false, threshold: false, shrink: false}
