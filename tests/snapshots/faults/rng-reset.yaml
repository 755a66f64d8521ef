model: builtin:tiny-llama
engine: {batch: 3, matmul: own, faults: [rng-reset]}
prompts: [{random: {length: 20, count: 3}}]
generate: {max_tokens: 24, temperature: 1, seed: 1}
vary: {kv_blocks: [auto, 6]}
diagnose: {fix: false, threshold: false, shrink: false}
