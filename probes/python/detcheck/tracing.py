"""The entry point: attaches the hooks, takes them off again, and writes the files."""

import json
import math
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from . import files, plain
from .buffers import describe_buffers
from .errors import TraceError
from .names import Names, hook_modules
from .recorder import Recorder


@contextmanager
def trace(
    model: torch.nn.Module,
    folder: str | os.PathLike[str],
    *,
    names: Names | None = None,
    taps: Iterable[str] = ("*",),
    incremental: bool = False,
    kv_dtype: str | torch.dtype | None = None,
    kv_scale: float | None = None,
    overwrite: bool = False,
) -> Iterator[None]:
    """Records the calls of `model` in the block, and then writes a trace for each sequence.

    Nothing is written if the block raises. The model's results do not change.

    Args:
        model: a transformers decoder, or any module whose first argument is token ids.
        folder: gets 0000.safetensors, 0001.safetensors and so on, in order of first appearance.
        names: maps modules to taps, as in `{"blocks.*.mlp": "layers.*.mlp_out"}`. A key means the
            module's output; `:input` after it means its input, and `[N]` picks one of several.
            For a transformers model these add to the built-in names, and take precedence.
        taps: shell patterns of the taps to keep, as in `["layers.*.out", "logits"]`.
        incremental: each call continues the one before. For models that are not from
            transformers and keep their own KV cache.
        kv_dtype: the type of a KV cache that is narrower than the model, such as "fp8_e4m3". An
            attention function of transformers that handles fp8 tensors is noticed without this.
        kv_scale: what the values of an fp8 cache, and all taps in fp8, are multiplied by.
        overwrite: replace the traces that `folder` holds.

    Raises:
        TraceError: for whatever cannot be recorded rightly, such as beam search.
    """
    folder = Path(folder)
    if files.traces_in(folder) and not overwrite:
        raise TraceError(f"{folder} already holds traces; pass overwrite=True to replace them")
    declared = _describe_cache(kv_dtype, kv_scale)
    recorder = Recorder([taps] if isinstance(taps, str) else list(taps))
    recorder.dtypes.update(parameter.dtype for parameter in model.parameters())
    with ExitStack() as stack:
        engine = _attach(stack, recorder, model, names or {}, incremental)
        folder.mkdir(parents=True, exist_ok=True)
        yield
    sequences = recorder.sequences()
    if not sequences:
        raise TraceError("nothing was recorded: call the traced model itself inside the block")
    metadata = {"engine": engine} | recorder.metadata() | declared
    if buffers := describe_buffers(model):
        metadata["buffers"] = json.dumps(buffers)
    files.replace_traces(folder, sequences, metadata)


def _describe_cache(dtype: str | torch.dtype | None, scale: float | None) -> dict[str, str]:
    metadata = {}
    if dtype is not None:
        names = files.DTYPE_NAMES | files.FP8_NAMES
        metadata["kv_dtype"] = names.get(dtype, dtype)
        if metadata["kv_dtype"] not in names.values():
            raise TraceError(f"kv_dtype is {dtype}; it can be {', '.join(names.values())}")
    if scale is not None:
        if not 0 < scale < math.inf:
            raise TraceError(f"kv_scale is {scale}; it must be a number above 0")
        metadata["kv_scale"] = repr(float(scale))
    return metadata


def _attach(
    stack: ExitStack, recorder: Recorder, model: torch.nn.Module, names: Names, incremental: bool
) -> str:
    """Returns the engine's name and version."""
    engine = f"torch {torch.__version__}"
    if unmatched := hook_modules(stack, recorder, model, names):
        raise TraceError(f"names: {type(model).__name__} has no module for {unmatched}")
    if _is_from_transformers(model):
        from . import decoder

        if incremental:
            raise TraceError("incremental= is not for transformers, whose cache tells the same")
        decoder.attach(stack, recorder, model)
        engine = f"transformers {sys.modules['transformers'].__version__}, {engine}"
    elif names:
        plain.follow_calls(stack, recorder, model, incremental)
    else:
        raise TraceError(
            f"{type(model).__name__} is not a transformers model: pass names=, or if it wraps such"
            " a model, trace that"
        )
    if unmatched := recorder.unmatched_patterns():
        raise TraceError(f"taps: none of this model's matches {unmatched}")
    return engine


def _is_from_transformers(model: torch.nn.Module) -> bool:
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(model, library.PreTrainedModel)
