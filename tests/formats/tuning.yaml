model: builtin:tiny-llama
engine: {backend: cpu, isa: scalar, numerics: tuned, tp: 2, tuning: {import: tuning-1.json}}
prompts: [Hi]
generate: {max_tokens: 1}
vary: {repeats: 2}
