# After a report on lmdeploy with Mixtral: five identical greedy requests, one at a time, gave
# several different outputs. The MoE gate read past the end of its row.
model: builtin:tiny-moe
engine: {dtype: fp16, tp: 2, faults: [gate-overread]}
prompts: [What is deep learning?]
vary:
  repeats: 5
expect: {axis: repeats, class: bug, tensor: router_weights}
