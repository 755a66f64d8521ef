"""Real rollouts: sampled token by token in a padded batch, and scored again in one prefill each."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS = ["rivers", "chess", "bread", "volcanoes", "jazz", "sorting a list", "the moon", "bees"]
REQUESTS = [
    "Write a short story about {}.",
    "Explain {} to a child, in a few sentences.",
    "List five facts about {}.",
    "I have 12 books on {} and give away 5. How many are left? Think step by step.",
]


def load(dtype=torch.bfloat16):
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype).eval(), tokenizer


@torch.no_grad()
def sample(model, tokenizer, n, length, seed, reports_raw=False, **sampler):
    """Rows with the sampler's logprobs, which are those after its settings unless `reports_raw`."""
    asks = [REQUESTS[i % 4].format(TOPICS[(i // 4 + seed) % 8]) for i in range(n)]
    chats = [[{"role": "user", "content": ask}] for ask in asks]
    batch = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    )
    torch.manual_seed(seed)
    made = model.generate(
        **batch,
        **{"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0} | sampler,
        max_new_tokens=length,
        output_logits=reports_raw,
        output_scores=not reports_raw,
        return_dict_in_generate=True,
    )
    outputs = made.sequences[:, batch["input_ids"].shape[1] :]
    steps = zip(made.logits if reports_raw else made.scores, outputs.T, strict=True)
    logprobs = torch.cat([s.float().log_softmax(-1).gather(1, ids[:, None]) for s, ids in steps], 1)
    rows = []
    for i, ids in enumerate(outputs.tolist()):
        ids = ids[: ids.index(tokenizer.eos_token_id) + 1] if tokenizer.eos_token_id in ids else ids
        prompt = batch["input_ids"][i][batch["attention_mask"][i].bool()].tolist()
        rows.append(
            {
                "id": f"{seed}-{i}",
                "prompt_ids": prompt,
                "output_ids": ids,
                "rollout_logprobs": logprobs[i, : len(ids)].tolist(),
                "trainer_logprobs": score(model, prompt, ids),
            }
        )
    return rows


@torch.no_grad()
def score(model, prompt, ids, temperature=1.0, window=None):
    """With a `window`, each token sees only so many, as under a wrong sliding window."""
    tokens = torch.tensor([prompt + ids[:-1]])
    ages = torch.arange(tokens.shape[1])[:, None] - torch.arange(tokens.shape[1])
    mask = ((ages >= 0) & (ages < window))[None, None] if window else None
    logits = model(tokens, attention_mask=mask, logits_to_keep=len(ids)).logits[0]
    logprobs = (logits.float() / temperature).log_softmax(-1)
    return logprobs.gather(1, torch.tensor(ids)[:, None])[:, 0].tolist()
