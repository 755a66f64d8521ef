model: builtin:tiny-llama
engine: {matmul: own}
prompts: [What is deep learning?, Hi]
generate: {max_tokens: 5}
