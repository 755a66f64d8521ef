"""Usage: knobs.py IN OUT HOW VALUE [VALUE]. A command whose logprobs drift under some settings.

HOW is one of
  `limit LIMIT X`      every answer drifts if X is at least LIMIT;
  `gaps ON`            if ON is 1, each answer drifts by the number that its prompt spells;
  `remedy NAME BATCH`  answers drift in a batch. The remedy `real` ends that, and `lucky` does so
                       only for the prompt "Hi".
"""

import json
import sys

import model

requests_path, out, how, *values = sys.argv[1:]
batch = int(values[1]) if how == "remedy" else 1


def drift_of(prompt):
    if how == "limit":
        return 1e-3 * (float(values[1]) >= float(values[0]))
    if how == "gaps":
        return int(values[0]) * float(bytes(prompt))
    is_cured = values[0] == "real" or (values[0] == "lucky" and prompt == list(b"Hi"))
    return 1e-3 * (batch > 1 and not is_cured)


with open(requests_path) as requests, open(out, "w") as answers:
    for request in map(json.loads, requests):
        prompt = request.get("ids") or list(request["prompt"].encode())
        ids, logprobs = model.generate(prompt, request["max_tokens"], drift_of(prompt))
        answer = {"id": request["id"], "output_ids": ids, "logprobs": logprobs, "batch": batch}
        print(json.dumps(answer), file=answers)
