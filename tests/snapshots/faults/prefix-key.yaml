model: builtin:tiny-llama
engine: {matmul: own, faults: [prefix-key]}
prompts: # blocks of 16 bytes; the second prompt has the first one's, in another order
  - "The first block.And the next oneThen comes a third, and a question?"
  - "And the next oneThe first block.Then comes a third, and a question?"
  - "The first block.This one shares a true prefix."
generate: {max_tokens: 4}
vary: {prefix_cache: [false, true], batch: [1, 4]}
diagnose: {fix: false, threshold: false, shrink: false}
