"""Makes the model that a run's `torch` settings describe."""

import importlib.util
import inspect
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..errors import TraceError
from .weights import borrow_weights
from .widening import dtype_of

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


@dataclass
class Loaded:
    model: torch.nn.Module
    tokenizer: Any = None
    source: str = ""  # from which a tokenizer may be loaded
    dtype: torch.dtype | None = None  # that it was made for, if its weights are of another

    def find_tokenizer(self) -> Any:
        """None if it has none. Without a file, transformers would make an empty one."""
        if self.tokenizer is None and self.source:
            from transformers import AutoTokenizer

            folder, self.source = self.source, ""
            names = "tokenizer.json", "tokenizer.model", "tokenizer_config.json", "vocab.json"
            if not Path(folder).is_dir() or any((Path(folder) / name).exists() for name in names):
                self.tokenizer = AutoTokenizer.from_pretrained(folder)
        return self.tokenizer

    def encode(self, prompt: str | list[Any] | dict[str, Any]) -> list[int]:
        tokenizer = self.find_tokenizer()
        if tokenizer is None:
            raise TraceError("a text prompt needs a tokenizer, and this model has none; give 'ids'")
        if isinstance(prompt, str):
            return list(tokenizer.encode(prompt))
        chat = prompt if isinstance(prompt, dict) else {"messages": prompt}
        options = {"add_generation_prompt": True, "tools": chat.get("tools")}
        options |= chat.get("chat_template_kwargs", {})
        text = tokenizer.apply_chat_template(chat["messages"], tokenize=False, **options)
        return list(tokenizer.encode(text, add_special_tokens=False))

    def eos(self) -> list[int]:
        ids = getattr(getattr(self.model, "generation_config", None), "eos_token_id", None)
        return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)


def _call_function(name: str, options: dict[str, Any]) -> Any:
    """`name` is FILE.py:FUNCTION. It gets those of the options that it has a parameter for."""
    file, _, function_name = name.rpartition(":")
    spec = importlib.util.spec_from_file_location(Path(file).stem, file)
    if not spec or not spec.loader or not Path(file).is_file():
        raise TraceError(f"torch.load must be FILE.py:FUNCTION, and there is no file '{file}'")
    sys.path.insert(0, str(Path(file).resolve().parent))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    if not callable(function := getattr(module, function_name, None)):
        raise TraceError(f"{file} has no function '{function_name}'")
    taken = [key for key in options if key in inspect.signature(function).parameters]
    return function(**{key: options.pop(key) for key in taken})


def _from_function(name: str, options: dict[str, Any]) -> Loaded:
    made = _call_function(name, options)
    model, tokenizer = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if not isinstance(model, torch.nn.Module):
        raise TraceError(f"{name} must return a torch.nn.Module, or one and its tokenizer")
    if "tp" in options:
        raise TraceError(f"tp needs {name} to have a parameter 'tp', and to shard the model")
    if "attention" in options and not hasattr(model, "set_attn_implementation"):
        raise TraceError(f"torch.attention needs {name} to have a parameter 'attention'")
    if "attention" in options:
        model.set_attn_implementation(options["attention"])
    return Loaded(model.to(options["dtype"]) if "dtype" in options else model, tokenizer)


def _sharding(n_ranks: int) -> dict[str, Any]:
    """The model's own `tp_plan`, as `from_pretrained` is asked for it."""
    if n_ranks == 1:
        return {}
    from transformers.distributed import DistributedConfig

    return {"distributed_config": DistributedConfig(tp_size=n_ranks)}


def load(settings: dict[str, Any], n_ranks: int = 1) -> Loaded:
    options = {"dtype": DTYPES[settings["dtype"]]} if "dtype" in settings else {}
    options |= {"attention": settings["attention"]} if "attention" in settings else {}
    options |= {"tp": n_ranks} if n_ranks > 1 else {}
    if n_ranks > 1 and "device" in settings:
        raise TraceError("tp gives each rank a GPU, or the CPU if there is none: omit torch.device")
    if "load" in settings:
        loaded = _from_function(settings["load"], options)
    else:
        from transformers import AutoModelForCausalLM

        model = AutoModelForCausalLM.from_pretrained(
            settings["model"],
            dtype=options.get("dtype", "auto"),
            attn_implementation=options.get("attention"),
            **_sharding(n_ranks),
        )
        loaded = Loaded(model, source=settings["model"])
    if "device" in settings or ("model" in settings and torch.cuda.is_available()):
        loaded.model.to(settings.get("device", "cuda"))
    loaded.model.eval()
    return loaded


def load_for(job: dict[str, Any]) -> Loaded:
    """To compare two dtypes in fp64, each runs its own code, on the weights of one."""
    settings, n_ranks = job["torch"], job["engine"]["tp"]
    if job.get("weights_dtype") in (None, settings.get("dtype")):
        return load(settings, n_ranks)
    with torch.random.fork_rng(range(torch.cuda.device_count())):
        lender = load(settings | {"dtype": job["weights_dtype"]}, n_ranks)
    loaded = load(settings, n_ranks)
    loaded.dtype = dtype_of(loaded.model)
    borrow_weights(loaded.model, lender.model)
    return loaded


def import_ahead(settings: dict[str, Any]) -> None:
    """What every run would import, which takes longer than a small model does. It runs no op."""
    importlib.import_module("torch._dynamo")  # as a dispatch mode does at its first op
    if "model" in settings or importlib.util.find_spec("transformers"):
        from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoTokenizer  # noqa: F401
        from transformers.utils import logging

        logging.disable_progress_bar()
        importlib.import_module("transformers.modeling_utils")
        importlib.import_module("transformers.generation.utils")
    if "model" in settings:
        MODEL_FOR_CAUSAL_LM_MAPPING.get(type(AutoConfig.from_pretrained(settings["model"])), None)
