"""Usage: models.py FOLDER. Saves SmolLM2-135M-Instruct there, as a checkpoint and as a GGUF."""

import sys
from pathlib import Path

from huggingface_hub import snapshot_download

sys.path.append(str(Path(__file__).resolve().parents[2] / "tools" / "bench"))
from gguf_file import write_gguf

folder = Path(sys.argv[1])
if not (folder / "smollm2.gguf").exists():
    files = ["*.json", "model.safetensors", "merges.txt"]
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    snapshot_download(name, local_dir=folder / "smollm2", allow_patterns=files)
    write_gguf(folder / "smollm2", folder / "draft.gguf").rename(folder / "smollm2.gguf")
