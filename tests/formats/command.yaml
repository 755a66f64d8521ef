command: [python3, -B, mock/command.py, "${in}", "${out}", "${batch}", lines]
prompts: [Hi]
generate: {max_tokens: 3}
vary: {batch: [1, 4]}
expect: diverged
golden: golden-1-command.json
