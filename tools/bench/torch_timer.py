"""transformers as a peer."""

import time

import torch
import transformers
from timing import Timer, Workload


def start_transformers(folder: str) -> Timer:
    """A bare loop over the model, which is faster than `generate`."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)

    def timer(work: Workload) -> tuple[float, float]:
        ids = torch.randint(model.config.vocab_size, (work.sequences, work.prompt_tokens))
        cache = None
        times = [time.perf_counter()]
        with torch.inference_mode():
            for _ in range(work.new_tokens):
                out = model(ids, past_key_values=cache, use_cache=True, logits_to_keep=1)
                ids, cache = out.logits.argmax(-1), out.past_key_values
                times.append(time.perf_counter())
        return times[1] - times[0], times[-1] - times[1]

    return timer
