# Speculation is meant to change no answer. But a draft is verified in one step of several rows, and
# tuned kernels sum those otherwise than one row. With --set engine.numerics=invariant and
# --set expect=identical, no bit changes.
model: builtin:tiny-llama
engine: {numerics: tuned, matmul: own}
prompts: [What is deep learning?, One two three. One two three. One]
generate: {max_tokens: 48}
vary:
  speculate: [0, 3, 8]
expect: diverged
