model: builtin:tiny-llama
engine: {backend: cpu, threads: 1}
prompts: [Hi]
generate: {max_tokens: 3}
golden: golden-1.json
