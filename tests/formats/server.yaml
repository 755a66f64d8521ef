server:
  url: http://127.0.0.1:${port}/v1
  api: vllm
  model: m
  start: [python3, -B, mock/server.py, "${port}", --api, vllm, --cache-drifts]
prompts: [Hi]
generate: {max_tokens: 3}
vary: {history: [cold, warm]}
expect: diverged
golden: golden-1-server.json
