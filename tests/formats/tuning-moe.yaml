model: builtin:tiny-moe
engine: {backend: cpu, isa: scalar, numerics: tuned, tuning: {import: tuning-1-moe.json}}
prompts: [Hi]
generate: {max_tokens: 1}
vary: {repeats: 2}
