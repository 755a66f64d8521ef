"""Follows the calls of any PyTorch model whose first argument is its token ids."""

import inspect
from contextlib import ExitStack
from typing import Any

import torch

from .batch import Batch, Step
from .errors import TraceError
from .patching import Function, around
from .recorder import Recorder


def follow_calls(
    stack: ExitStack, recorder: Recorder, model: torch.nn.Module, incremental: bool
) -> None:
    def call(method: Function, *args: Any, **kwargs: Any) -> Any:
        arguments = named_arguments(model.forward, args, kwargs)
        ids = token_ids(next(iter([*args, *arguments.values()]), None))
        batch = recorder.batches[-1] if incremental and recorder.batches else Batch(len(ids))
        step = Step(batch, ids, arguments.get("attention_mask"), batch.n_columns)
        with recorder.recording(step, ids.device):
            return method(*args, **kwargs)

    # _call_impl runs the model's own hooks around forward, so its output can be a tap as well.
    stack.enter_context(around(model, "_call_impl", call))


def named_arguments(
    function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """The arguments that are not None, in the order of the function's parameters."""
    parameters = inspect.signature(function).parameters
    given = dict.fromkeys(parameters) | dict(zip(parameters, args, strict=False)) | kwargs
    return {name: value for name, value in given.items() if value is not None}


def token_ids(ids: Any) -> torch.Tensor:
    if not isinstance(ids, torch.Tensor) or ids.is_floating_point() or ids.dim() != 2:
        raise TraceError("the model's first argument must be token ids, as [batch, length]")
    return ids
