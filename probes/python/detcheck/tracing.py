"""The entry point: attaches the hooks, takes them off again, and writes the files."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from . import files, plain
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
        overwrite: replace the traces that `folder` holds.

    Raises:
        TraceError: for whatever cannot be recorded rightly, such as beam search.
    """
    folder = Path(folder)
    if files.traces_in(folder) and not overwrite:
        raise TraceError(f"{folder} already holds traces; pass overwrite=True to replace them")
    recorder = Recorder([taps] if isinstance(taps, str) else list(taps))
    recorder.dtypes.update(parameter.dtype for parameter in model.parameters())
    with ExitStack() as stack:
        engine = _attach(stack, recorder, model, names or {}, incremental)
        folder.mkdir(parents=True, exist_ok=True)
        yield
    sequences = recorder.sequences()
    if not sequences:
        raise TraceError("nothing was recorded: call the traced model itself inside the block")
    metadata = {"engine": engine, "dtype": recorder.narrowest_dtype()}
    files.replace_traces(folder, sequences, metadata)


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
