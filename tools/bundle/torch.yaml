# The PyTorch probe on a GPU. Batches may round differently there; a bug is a failure.
torch: {load: "torch_model.py:load", device: cuda}
prompts: [{ids: [3, 1, 4, 1, 5, 9, 2, 6]}]
generate: {max_tokens: 4}
vary: {batch: [1, 16]}
compare: {allow_rounding: true}
diagnose: {fix: false, threshold: false, shrink: false}
