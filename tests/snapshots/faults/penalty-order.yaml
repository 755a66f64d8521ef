model: builtin:tiny-llama
engine: {matmul: own, faults: [penalty-order]}
prompts: [What is deep learning?]
generate: {max_tokens: 8}
vary:
  traffic: [none, {prompts: [{text: Hello, generate: {temperature: 1, presence_penalty: 2}}]}]
diagnose: {fix: false, threshold: false, shrink: false}
