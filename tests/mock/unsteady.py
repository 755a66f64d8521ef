"""Usage: unsteady.py IN OUT HOW [BATCH]. A command whose answers change from request to request.

HOW is `steady`; `token` or `logprob`, for that of the third request alone; `always`; or `once`,
which is `always` and then never ends when it is started again.
"""

import json
import os
import sys
import time

requests_path, out, how, *batch = sys.argv[1:]
size = int(batch[0]) if batch else 1
if how == "once" and os.path.exists("pid"):
    time.sleep(600)

with open(requests_path) as requests, open(out, "w") as answers:
    for i, request in enumerate(map(json.loads, requests)):
        drift = {"logprob": i == 2, "always": i + size, "once": i}.get(how, 0) / 65536
        answer = {
            "id": request["id"],
            "output_ids": [7, 8 + (how == "token" and i == 2)],
            "logprobs": [-0.5, -0.25 - drift],
            "batch": size,
        }
        print(json.dumps(answer), file=answers)

with open("pid.new", "w") as file:
    print(os.getpid(), file=file)
os.rename("pid.new", "pid")
