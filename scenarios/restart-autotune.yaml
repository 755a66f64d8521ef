# After a report on lmdeploy with Qwen MoE: outputs were stable within a server's life, and changed
# at each restart, since matmul tactics are timed at start-up. The clock is scripted here so that
# the scenario always shows it; --set engine.tuning=null uses the real one.
model: builtin:tiny-moe
engine: {dtype: fp16, numerics: tuned, matmul: own, autotune: true, tuning: {clock: 1}}
prompts: [What is deep learning?]
vary:
  restarts: 4
  repeats: 2
expect: {axis: restarts, class: reordering, op: matmul, fix: {confirmed: true}}
