model: builtin:tiny-moe
engine: {backend: cpu, threads: 1}
prompts: [Hi]
generate: {max_tokens: 1}
