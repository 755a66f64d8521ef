# Run this with: detcheck run FILE
# For completion in an editor, save `detcheck init --schema` and name it here, as in
#   yaml-language-server: $schema=scenario.schema.json

model: VALUE # a checkpoint folder, a GGUF file, a hub id (org/name) or a builtin

engine:
  numerics: tuned # chooses kernels as production engines do; `invariant` gives the same bits always
  # dtype: bf16   # fp32, fp16 or bf16; by default the checkpoint's

prompts:
  - Deep learning is # plain text is continued, with no chat template
  # - messages: [{role: user, content: Hello}]
  # - file: prompts.jsonl

generate: {max_tokens: 32} # greedy, unless you give a temperature, top_k or top_p

# The first value of each axis is the baseline, and each other one is a run.
vary:
  batch: [1, 4]
  tp: [1, 2]
  restarts: 2

# Tuned numerics do diverge, and this passes as long as that is only rounding. Without it, the
# scenario passes only if every run has the same bits.
expect: {verdict: diverged, class: reordering}

# golden: golden.json # holds later runs to this baseline; --update-golden writes it
