command: [python3, -B, mock/command.py, "${in}", "${out}", "${batch}", traces]
prompts: [Hi]
generate: {max_tokens: 3}
golden: golden-1-traces.json
