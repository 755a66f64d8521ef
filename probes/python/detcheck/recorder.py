"""What the hooks of one trace share: which taps are wanted, and the call in progress."""

from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase

import torch

from .batch import Batch, Step
from .errors import TraceError
from .files import DTYPE_NAMES, FP8_NAMES, Sequence


class Recorder:
    def __init__(self, patterns: list[str]) -> None:
        self.patterns = patterns
        self.claimed: set[str] = set()
        self.dtypes = {torch.float32}  # all that the model was seen to compute in
        self.kv_dtypes: set[torch.dtype] = set()  # and those of 8 bits that attention used
        self.head_dims: set[int] = set()
        self.batches: list[Batch] = []
        self.step: Step | None = None

    def claim(self, tap: str) -> bool:
        """Whether the caller is to record this tap: it is wanted, and has no other source."""
        if tap in self.claimed or not any(fnmatchcase(tap, each) for each in self.patterns):
            return False
        self.claimed.add(tap)
        return True

    def unmatched_patterns(self) -> list[str]:
        return [p for p in self.patterns if not any(fnmatchcase(tap, p) for tap in self.claimed)]

    @contextmanager
    def recording(self, step: Step, device: torch.device) -> Iterator[None]:
        """Surrounds a forward call. One that fails leaves no rows."""
        if self.step is not None:
            raise TraceError("the model was called while it was running, by itself or by a thread")
        self.dtypes.add(_matmul_dtype(device))
        self.step = step
        try:
            yield
        finally:
            self.step = None
        if step.batch.n_columns == 0:
            self.batches.append(step.batch)
        step.commit()

    def record(self, tap: str, tensor: torch.Tensor) -> None:
        """Does nothing outside a forward call, as when a backward pass runs a layer again."""
        if self.step is not None:
            self.step.add(tap, self.snapshot(tap, tensor))

    def snapshot(self, tap: str, tensor: torch.Tensor) -> torch.Tensor:
        """A copy in a type that traces have. The model may go on to overwrite its own."""
        if not tensor.is_floating_point():
            return tensor.to("cpu", torch.int32, copy=True)
        if tensor.dtype in DTYPE_NAMES:
            self.dtypes.add(tensor.dtype)
        elif tensor.dtype not in FP8_NAMES:
            raise TraceError(
                f"{tap} is {tensor.dtype}; traces hold float32, float16, bfloat16, float8_e4m3fn"
                " and float8_e5m2"
            )
        return tensor.detach().to("cpu", copy=True)

    def sequences(self) -> list[Sequence]:
        return [each for batch in self.batches for each in batch.sequences if each.tokens]

    def metadata(self) -> dict[str, str]:
        """What the calls showed of the model. Of several types, the narrowest counts."""
        known = {"dtype": [name for dtype, name in DTYPE_NAMES.items() if dtype in self.dtypes][-1]}
        if fp8 := [name for dtype, name in FP8_NAMES.items() if dtype in self.kv_dtypes]:
            known["kv_dtype"] = fp8[-1]
        if len(self.head_dims) == 1:
            known["head_dim"] = str(*self.head_dims)
        return known


def _matmul_dtype(device: torch.device) -> torch.dtype:
    """What a matmul rounds float32 inputs to. TF32 has as many digits as float16."""
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    precision = getattr(getattr(backend, "matmul", None), "fp32_precision", "ieee")
    return {"tf32": torch.float16, "bf16": torch.bfloat16}.get(precision, torch.float32)
