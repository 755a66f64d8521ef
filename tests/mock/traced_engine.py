"""Usage: traced_engine.py IN OUT DETCHECK ENGINE. A command that writes real traces.

They are those of builtin:tiny-llama in detcheck's own engine, with the settings ENGINE.
"""

import json
import subprocess
import sys

requests_path, out, detcheck, engine = sys.argv[1:]
with open(requests_path) as file:
    requests = [json.loads(line) for line in file]
scenario = {
    "model": "builtin:tiny-llama",
    "prompts": [{"ids": r.get("ids") or list(r["prompt"].encode())} for r in requests],
    "generate": {"max_tokens": requests[0]["max_tokens"]},
}
with open("traced.yaml", "w") as file:
    json.dump(scenario, file)
subprocess.run(
    [detcheck, "trace", "traced.yaml", "--set", f"engine={engine}", "--out", out], check=True
)
