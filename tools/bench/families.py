"""Times detcheck's engine and transformers in turn, on mid-sized random models of today's kinds."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from timing import WORKLOADS, measure, ratio, start_detcheck, summary
from torch_timer import start_transformers

COMMON = {"vocab_size": 32000, "hidden_size": 1024, "max_position_embeddings": 2048}
MODELS: dict[str, dict[str, Any]] = {
    "moe": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 6,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 64,
        "num_experts": 32,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 384,
    },
    "hybrid": {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 8,
        "full_attention_interval": 4,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
    "latent": {
        "model_type": "deepseek_v3",
        "num_hidden_layers": 6,
        "first_k_dense_replace": 1,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "num_key_value_heads": 8,
        "q_lora_rank": 384,
        "kv_lora_rank": 512,
        "n_routed_experts": 32,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 384,
    },
}


def save_random(folder: Path, options: dict[str, Any]) -> None:
    torch.manual_seed(1)
    config = transformers.AutoConfig.for_model(**COMMON, **options)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)


def print_rows(name: str, folder: Path, command: list[str], rounds: int) -> str:
    """Returns the device's name."""
    device, invariant = start_detcheck([*command, "numerics=invariant"])
    tuned = start_detcheck([*command, "numerics=tuned", "matmul=own"])[1]
    timers = [invariant, tuned, start_transformers(str(folder))]
    size = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    for work in WORKLOADS:
        ours, unpinned, theirs = measure(timers, work, rounds)
        cells = [
            f"{name}, {size / 2e6:.0f}M",
            work.name,
            summary(ours),
            summary(theirs),
            f"{ratio(ours, theirs):.2f}",
            f"{ratio(unpinned, ours):.2f}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
    return device


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the folder with bench-engine")
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--keep", type=Path, help="a folder that keeps the models between runs")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    torch.set_num_threads(args.threads)
    transformers.logging.disable_progress_bar()
    print(f"transformers {transformers.__version__}, torch {torch.__version__}")
    print(f"Tokens a second: the median of {args.rounds} rounds, and the range.\n")
    print("| Model | Workload | detcheck | transformers | Ratio | Time against `tuned` |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.models:
            folder = (args.keep or Path(scratch)) / name
            if not folder.exists():
                save_random(folder, MODELS[name])
            engine = str(args.build / "bench-engine")
            command = [engine, str(folder), "backend=cpu", f"threads={args.threads}"]
            device = print_rows(name, folder, command, args.rounds)
    print(f"\n{args.threads} threads, {device}")


if __name__ == "__main__":
    main()
