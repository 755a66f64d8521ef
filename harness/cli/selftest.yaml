# What `detcheck selftest` plants, and where each fault must be found. Each scenario runs with and
# without its fault, under both numerics, and with and without `audit`. Under `tuned` it also has
# harmless noise to hide behind.
- fault: gate-overread
  found: {tensor: router_weights, class: bug}
  scenario:
    model: builtin:tiny-moe
    prompts: [What is deep learning?]
    generate: {max_tokens: 8}
    vary: {repeats: 3, batch: [1, 4]}

- fault: {long-prefill: 90}
  found: {tensor: kv_cache, class: bug}
  scenario:
    model: builtin:tiny-neox
    prompts: [{random: {length: 100}}]
    generate: {max_tokens: 2}
    vary: {length: [40, 100]}

- fault: tuning-rank0
  found: {op: matmul, rank: 1, class: reordering}
  tuned_only: true
  scenario:
    model: builtin:tiny-moe
    engine: {tp: 2, autotune: true}
    prompts: [What is deep learning?]
    generate: {max_tokens: 4}
    vary:
      tuning: [{clock: 1, export: "${report}/tuning.json"}, {import: "${report}/tuning.json"}]

- fault: stale-page
  found: {tensor: attn, class: bug}
  scenario:
    model: builtin:tiny-llama
    prompts: [What is deep learning?]
    generate: {max_tokens: 4}
    vary: {history: [zeros, nan], batch: [1, 4]}

- fault: slot-overflow
  found: {tensor: kv_cache, class: bug}
  scenario:
    model: builtin:tiny-neox
    engine: {prefix_cache: true}
    prompts: [What is deep learning?]
    generate: {max_tokens: 4}
    vary:
      history: [zeros, {memory: zeros, after: [{random: {length: 140, count: 4}}]}]
      batch: [1, 4]

- fault: padding-write
  found: {tensor: kv_cache, class: bug}
  scenario:
    model: builtin:tiny-llama
    engine: {kv_blocks: 6}
    prompts: [{random: {length: 21}}, {random: {length: 64, seed: 1}}]
    generate: {max_tokens: 1}
    vary: {batch: [1, 2]}

- fault: mixed-step-offset
  found: {tensor: attn, class: bug}
  scenario:
    model: builtin:tiny-llama
    prompts: [What is deep learning?]
    generate: {max_tokens: 8}
    vary: {traffic: [none, {concurrency: 3, arrivals: staggered}]}

- fault: lse-layout
  found: {tensor: attn, class: bug}
  tuned_only: true
  scenario:
    model: builtin:tiny-llama
    prompts: [{random: {length: 50}}]
    generate: {max_tokens: 8}
    vary: {batch: [1, 4]}

- fault: prefix-key
  found: {tensor: kv_cache, class: bug}
  scenario:
    model: builtin:tiny-llama
    prompts: # blocks of 16 bytes; the second prompt has the first one's, in another order
      - "The first block.And the next oneThen comes a third, and a question?"
      - "And the next oneThe first block.Then comes a third, and a question?"
      - "The first block.This one shares a true prefix."
    generate: {max_tokens: 4}
    vary: {prefix_cache: [false, true], batch: [1, 4]}

- fault: batch-rope
  found: {tensor: q_rope, class: bug}
  scenario:
    model: builtin:tiny-llama
    prompts: [What is deep learning?]
    generate: {max_tokens: 8}
    vary: {traffic: [none, {prompts: [{random: {length: 100}}], concurrency: 4}]}

- fault: rank-ties
  found: {tensor: router_experts, class: bug}
  scenario:
    model: builtin:tiny-moe
    engine: {dtype: bf16} # whose few digits give a long prompt some ties
    prompts: [{random: {length: 200}}]
    generate: {max_tokens: 2}
    vary: {tp: [1, 4]}

- fault: penalty-order
  found: {tensor: scores, class: bug}
  scenario:
    model: builtin:tiny-llama
    prompts: [What is deep learning?]
    generate: {max_tokens: 8}
    vary:
      traffic: [none, {prompts: [{text: Hello, generate: {temperature: 1, presence_penalty: 2}}]}]

- fault: rng-reset
  found: {tensor: token, class: bug}
  scenario:
    model: builtin:tiny-llama
    engine: {batch: 3}
    prompts: [{random: {length: 20, count: 3}}]
    generate: {max_tokens: 24, temperature: 1, seed: 1}
    vary: {kv_blocks: [auto, 6]}

- fault: rare-flip
  found: {tensor: layers.0.act, class: bug}
  scenario: # 1,000 passes all escape a chance of 1 in 50 about once in 600 million
    model: builtin:tiny-llama
    prompts: [Hi]
    generate: {max_tokens: 1}
    vary: {repeats: 1000, tp: [1, 2]}

- fault: argmax-tp
  found: {tensor: token, class: bug}
  scenario:
    model: builtin:tiny-llama
    prompts: [What is deep learning?]
    generate: {max_tokens: 8}
    vary: {tp: [1, 4]}

- fault: argmax-tail
  found: {tensor: token, class: bug}
  scenario: # every greedy run has it; the least temperature takes the host's sampler instead
    model: builtin:tiny-qwen
    engine: {dtype: fp32} # which has no ties
    prompts: [What is deep learning?]
    generate: {max_tokens: 8}
    vary: {generate.temperature: [0, 0.0001], batch: [1, 4]}

- fault: idle-row-token
  found: {tensor: next_token, class: bug}
  scenario:
    model: builtin:tiny-llama
    engine: {prefill_chunk: 32}
    prompts: [What is deep learning?, {random: {length: 100}}]
    generate: {max_tokens: 8}
    vary: {batch: [1, 2]}

- fault: logprob-offset
  found: {tensor: logprob, class: bug}
  scenario:
    model: builtin:tiny-llama
    prompts: [What is deep learning?, Hello there]
    generate: {max_tokens: 8}
    vary: {batch: [1, 4]}

- fault: knorm-shard
  found: {tensor: k_norm, rank: 1, class: bug}
  scenario:
    model: builtin:tiny-qwen
    prompts: [What is deep learning?]
    generate: {max_tokens: 4}
    vary: {tp: [1, 6]}

- fault: ring-evict
  found: {tensor: attn, position: 74, class: bug}
  scenario:
    model: builtin:tiny-qwen
    prompts: [{random: {length: 148}}]
    generate: {max_tokens: 2}
    vary: {prefill_chunk: [16, 74]}

- fault: stale-input-token
  found: {tensor: embed, class: bug}
  scenario:
    model: builtin:tiny-llama
    engine: {prefill_chunk: 32}
    prompts: [{random: {length: 100}}, What is deep learning?]
    generate: {max_tokens: 8}
    vary: {batch: [1, 2]}

- fault: neighbour-stop
  found: {tensor: finish, class: bug}
  scenario:
    model: builtin:tiny-llama
    prompts: [{text: Hello there, generate: {max_tokens: 3}}, What is deep learning?]
    generate: {max_tokens: 8}
    vary: {batch: [1, 2]}

- fault: long-neighbour
  found: {tensor: q_rope, class: bug}
  scenario:
    model: builtin:tiny-phi
    prompts: [What is deep learning?, {random: {length: 70}}]
    generate: {max_tokens: 4}
    vary: {batch: [1, 2]}

- fault: kept-draft
  found: {tensor: kv_cache, class: bug}
  scenario:
    model: builtin:tiny-llama
    prompts: [What is deep learning?]
    generate: {max_tokens: 12}
    vary: {speculate: [0, 3]}

- fault: stale-state
  found: {tensor: delta, class: bug}
  scenario:
    model: builtin:tiny-hybrid
    prompts: [What is deep learning?]
    generate: {max_tokens: 4}
    vary: {history: [cold, {after: [Hello there]}], tp: [1, 2]}

- fault: draft-in-state
  found: {tensor: delta, class: bug}
  scenario:
    model: builtin:tiny-hybrid
    prompts: [What is deep learning?]
    generate: {max_tokens: 12}
    vary: {speculate: [0, 3]}

- fault: state-grid
  found: {tensor: delta, class: bug}
  scenario:
    model: builtin:tiny-hybrid
    prompts: [{random: {length: 90, count: 2, shared_prefix: 82}}]
    generate: {max_tokens: 2}
    vary: {prefix_cache: [false, true]}
