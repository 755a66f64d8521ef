model: builtin:tiny-llama
engine: {kv_blocks: 6, matmul: own, faults: [padding-write]}
prompts: [{random: {length: 21}}, {random: {length: 64, seed: 1}}]
generate: {max_tokens: 1}
vary: {batch: [1, 2]}
diagnose: {fix: false, threshold: false, shrink: false}
