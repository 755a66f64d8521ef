"""All that is known about transformers. Nothing else in the package imports it."""

from contextlib import ExitStack

import torch
from transformers import PreTrainedModel

from ..errors import TraceError
from ..names import hook_modules
from ..recorder import Recorder
from . import attention, experts, families
from .calls import Calls
from .generation import Generation


def attach(stack: ExitStack, recorder: Recorder, model: PreTrainedModel) -> None:
    if model.config.is_encoder_decoder:
        raise TraceError(f"{type(model).__name__} has an encoder; only decoders can be traced")
    config, body = model.config.get_text_config(), model.get_decoder()
    path, layers = _find_layers(body, config.num_hidden_layers)
    family = families.family_of(config, path, layers)

    hook_modules(stack, recorder, body, family.names)
    attention.watch(stack, recorder, layers, family.has_rope)
    if family.has_experts:
        experts.watch(stack, recorder, layers)
    else:
        experts.watch_routers(stack, recorder, layers)
    calls = Calls(stack, recorder, model)
    if model.can_generate():
        Generation(stack, recorder, model, calls)


def _find_layers(body: torch.nn.Module, n_layers: int) -> tuple[str, torch.nn.ModuleList]:
    for path, module in body.named_modules():
        if isinstance(module, torch.nn.ModuleList) and len(module) == n_layers:
            return path, module
    raise TraceError(f"{type(body).__name__} has no list of its {n_layers} layers")
