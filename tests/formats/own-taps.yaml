command: [python3, -B, mock/command.py, "${in}", "${out}", "${batch}", own-taps]
prompts: [Hi]
generate: {max_tokens: 3}
golden: golden-1-own-taps.json
