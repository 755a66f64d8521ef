model: builtin:tiny-moe
engine: {dtype: bf16, matmul: own, faults: [rank-ties]} # whose few digits give a long prompt some ties
prompts: [{random: {length: 200}}]
generate: {max_tokens: 2}
vary: {tp: [1, 4]}
diagnose: {fix: false, threshold: false, shrink: false}
