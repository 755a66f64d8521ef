# After the same report: with imported tactics the outputs were stable, yet differed from the run
# that exported them. Each rank tuned for itself, and only rank 0 was saved. detcheck's own tuning
# file holds every rank: --set engine.faults=null --set expect=identical.
model: builtin:tiny-moe
engine: {dtype: fp16, numerics: tuned, matmul: own, tp: 2, autotune: true, faults: [tuning-rank0]}
prompts: [What is deep learning?]
vary:
  tuning:
    - {clock: 1, export: "${report}/tuning.json"}
    - {import: "${report}/tuning.json"}
expect: {axis: tuning, class: reordering, op: matmul, rank: 1, fix: {confirmed: true}}
