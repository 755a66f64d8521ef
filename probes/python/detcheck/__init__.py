"""Records a PyTorch model's tensors as traces for `detcheck diff`.

```python
with detcheck.trace(model, "traces/batched"):
    model.generate(**batch, max_new_tokens=32)
```
"""

from .errors import TraceError, TraceWarning
from .names import Fused
from .tracing import trace

__all__ = ["Fused", "TraceError", "TraceWarning", "trace"]
