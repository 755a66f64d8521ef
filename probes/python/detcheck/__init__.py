"""Tells you why a PyTorch model gave the same prompt a different answer.

```python
detcheck.assert_reproducible(model, prompts, batch=[1, 4])
finding = detcheck.compare(model, run_a, run_b)
with detcheck.pin(*finding.pins):
    run_b()
with detcheck.trace(model, "traces/batched"):  # for `detcheck diff`
    model.generate(**batch, max_new_tokens=32)
stats = detcheck.mismatch(rollout_logprobs, trainer_logprobs, mask)
```
"""

from .checks import Finding, assert_reproducible, compare
from .errors import TraceError, TraceWarning
from .names import Fused
from .probe.widening import pin
from .rollouts import Mismatch, mismatch
from .tracing import trace

__all__ = [
    "Finding",
    "Fused",
    "Mismatch",
    "TraceError",
    "TraceWarning",
    "assert_reproducible",
    "compare",
    "mismatch",
    "pin",
    "trace",
]
