# Run this with: detcheck run FILE

server:
  url: VALUE
  api: openai # or vllm, sglang, tgi, lmdeploy, triton, llama.cpp, ollama; those show more
  # model: my-model
  # key_env: API_KEY # the variable that holds the key
  # start: [vllm, serve, my-model, -tp, "${tp}"] # lets detcheck restart it, and vary its arguments

prompts:
  - What is deep learning?
  # - messages: [{role: user, content: Hello}]

generate: {max_tokens: 32} # greedy, unless you give a temperature

# The first value of each axis is the baseline, and each other one is a run.
vary:
  batch: [1, 8] # requests that are released together
  repeats: 3 # since timing decides which of them share a step
  # history: [cold, warm] # a hit in the prefix cache
  # restarts: 2
  # vars.tp: [1, 2]

# compare: {tolerance: 0.001} # excuses small gaps between logprobs
# golden: golden.json # catches an upgrade that changes outputs; --update-golden writes it
