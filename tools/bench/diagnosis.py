"""Times a diagnosis against the pair of runs that called for it."""

import argparse
import json
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Any

SCENARIO = {
    "engine": {"numerics": "tuned", "backend": "cpu", "dtype": "bf16"},
    "prompts": ["What is deep learning?"],
    "generate": {"max_tokens": 48, "ignore_eos": True},
    "vary": {"batch": [1, 4]},
    "expect": "diverged",
}
MODELS = ["builtin:tiny-llama", "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]


def check(detcheck: str, scenario: dict[str, Any]) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "s.yaml")
        path.write_text(json.dumps(scenario))
        subprocess.run([detcheck, "run", path, "--out", folder], check=True, capture_output=True)
        return json.loads(Path(folder, "result.json").read_text())


def measure(detcheck: str, model: str, rounds: int) -> str:
    located = check(detcheck, SCENARIO | {"model": model, "diagnose": False})
    extra_runs = located["launches"] - len(located["runs"]) - len(located["controls"])
    steps = {"threshold": False, "shrink": False}
    results = [
        check(detcheck, SCENARIO | {"model": model, "diagnose": steps}) for _ in range(rounds)
    ]
    pairs = [sum(run["seconds"] for run in result["runs"]) for result in results]
    ratios = [r["diagnosis"]["seconds"] / pair for r, pair in zip(results, pairs, strict=True)]
    finding, matmul = results[0]["findings"][0], results[0]["audit"]["elements"]["matmul"]
    cells = [
        model,
        f"{statistics.median(pairs):.2f} s",
        f"{extra_runs}, to {located['findings'][0]['tensor']}",
        f"{statistics.median(ratios):.1f} ({min(ratios):.1f} to {max(ratios):.1f})",
        f"{matmul['judged'] / matmul['computed']:.0%}",
        ", ".join(finding["fix"]["pin"]),
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("detcheck", help="the path of the program")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print("| Model | The pair | Runs to locate | Audit and fix, in pairs | Matmul judged | Pins |")
    print("|---|---|---|---|---|---|")
    for model in MODELS:
        print(measure(args.detcheck, model, args.rounds), flush=True)


if __name__ == "__main__":
    main()
