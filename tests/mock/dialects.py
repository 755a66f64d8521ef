"""Each server's requests and replies, as its documentation has them, with the fields it refuses."""

from dataclasses import dataclass

STANDARD = {"model", "prompt", "messages", "max_tokens", "temperature", "top_p", "seed", "stop"}
STANDARD |= {"logprobs", "top_logprobs", "presence_penalty", "frequency_penalty"}


class Refused(Exception):
    pass


@dataclass
class Output:
    prompt: list
    ids: list
    logprobs: list
    prompt_logprobs: list
    cached: int

    @property
    def text(self):
        return bytes(self.ids).decode()

    def entries(self, with_ids):
        def entry(token, logprob):
            return {"token": chr(token), "logprob": logprob} | ({"id": token} if with_ids else {})

        pairs = zip(self.ids, self.logprobs, strict=True)
        return [
            entry(i, p) | {"top_logprobs": [entry(i, p), entry(32, p - 0.25)]} for i, p in pairs
        ]


def demand(condition, why):
    if not condition:
        raise Refused(why)


def openai(body, run, extras=frozenset(), ids="token_ids"):
    demand(set(body) <= STANDARD | extras, f"unknown fields: {set(body) - STANDARD}")
    demand("temperature" in body or body.get("top_k") == 1, "the default temperature samples")
    prompt = body.get("prompt") or body["messages"]
    out = run(prompt, body["max_tokens"], body.get("cache_salt"), body.get("cache_prompt"))
    choice = {"index": 0, "finish_reason": "length", "logprobs": None}
    if "messages" in body:
        choice["message"] = {"role": "assistant", "content": out.text}
        if body.get("logprobs") is True:
            choice["logprobs"] = {"content": out.entries(with_ids=False)}
    else:
        choice["text"] = out.text
        if body.get("logprobs"):
            tops = [{chr(i): p, " ": p - 0.25} for i, p in zip(out.ids, out.logprobs, strict=True)]
            choice["logprobs"] = {
                "tokens": list(out.text),
                "token_logprobs": out.logprobs,
                "top_logprobs": tops,
            }
    if body.get("return_token_ids"):
        choice[ids] = out.ids
    if body.get("return_token_ids") and ids != "output_ids":
        choice["prompt_token_ids"] = out.prompt
    if "prompt_logprobs" in body:
        pairs = zip(out.prompt, out.prompt_logprobs, strict=True)
        choice["prompt_logprobs"] = [p and {str(i): {"logprob": p, "rank": 3}} for i, p in pairs]
    usage = {"prompt_tokens": len(out.prompt), "completion_tokens": len(out.ids)}
    reply = {"model": "m", "choices": [choice], "usage": usage}
    return reply | ({"timings": {"cache_n": out.cached}} if "cache_prompt" in extras else {})


def vllm(body, run):
    extras = {"return_token_ids", "repetition_penalty", "cache_salt", "prompt_logprobs", "top_k"}
    demand(body["temperature"] == 0 or "top_p" in body, "the model's own top_p would apply")
    return openai(body, run, extras | {"min_p"})


def lmdeploy_chat(body, run):
    return openai(
        body, run, {"return_token_ids", "repetition_penalty", "top_k", "min_p"}, "output_ids"
    )


def llama_cpp_chat(body, run):
    return openai(body, run, {"cache_prompt", "repeat_penalty", "top_k", "min_p"})


def generate_route(body, out):
    meta = {"prompt_tokens": len(out.prompt), "finish_reason": {"type": "length"}}
    if body.get("return_logprob"):
        meta["output_token_logprobs"] = [
            [p, i, None] for i, p in zip(out.ids, out.logprobs, strict=True)
        ]
    if body.get("logprob_start_len") == 0:
        meta["input_token_logprobs"] = [
            [p, i, None] for i, p in zip(out.prompt, out.prompt_logprobs, strict=True)
        ]
    return {
        "text": out.text,
        "output_ids": out.ids,
        "meta_info": meta | {"cached_tokens": out.cached},
    }


def sglang(body, run):
    settings = body["sampling_params"]
    demand(
        settings.get("top_k") != 0 and "temperature" in settings, "top_k must be -1 or at least 1"
    )
    prompt = body.get("text") or body["input_ids"]
    return generate_route(body, run(prompt, settings["max_new_tokens"], body.get("cache_salt")))


def lmdeploy(body, run):
    demand(body.get("top_k") == 1 or body.get("temperature", 0) > 0, "it samples unless top_k is 1")
    demand("seed" not in body, "it has no seed")
    reply = generate_route(body, run(body.get("prompt") or body["input_ids"], body["max_tokens"]))
    meta = reply["meta_info"]
    del meta["cached_tokens"]
    meta["output_token_logprobs"] = [entry[:2] for entry in meta["output_token_logprobs"]]
    return reply


def tgi(body, run):
    given = body["parameters"]
    demand(given.get("temperature", 1) > 0, "`temperature` must be strictly positive")
    demand(given.get("top_p", 0.5) < 1 and given.get("top_k", 1) > 0, "`top_p` must be < 1.0")
    demand(isinstance(body["inputs"], str) and given["details"], "inputs must be a string")
    out = run(body["inputs"], given["max_new_tokens"])
    tokens = [entry | {"text": entry["token"]} for entry in out.entries(with_ids=True)]
    tops = [token.pop("top_logprobs") for token in tokens]
    return {"generated_text": out.text, "details": {"tokens": tokens, "top_tokens": tops}}


def triton(body, run):
    out = run(body["text_input"], body["max_tokens"])
    has_logprobs = body["return_log_probs"] and "top_k" in body
    return {"text_output": out.text, "output_log_probs": out.logprobs if has_logprobs else 0.0}


def ollama(body, run):
    if body.get("keep_alive") == 0:
        return run(None, 0)
    demand(
        body["raw"] and not body["stream"] and body["model"], "it would stream, or use a template"
    )
    out = run(body["prompt"], body["options"]["num_predict"])
    reply = {"response": out.text, "logprobs": out.entries(with_ids=False), "done_reason": "length"}
    return reply | {"prompt_eval_duration": 10**6 if out.cached else 10**11}


def llama_cpp(body, run):
    """A token that ends inside a character gets no entry; here that is every "q"."""
    out = run(body["prompt"], body["n_predict"], uses_cache=body.get("cache_prompt"))
    entries = [entry for entry in out.entries(with_ids=True) if entry["token"] != "q"]
    reply = {"content": out.text, "tokens": out.ids, "completion_probabilities": entries}
    return reply | {"timings": {"cache_n": out.cached}}


def describe(args, counters):
    """The pages that can be got."""
    owner = {"llama.cpp": "llamacpp"}.get(args.api, args.api)
    listed = {"/v1/models": {"data": [{"id": "m", "owned_by": owner, "root": args.weights}]}}
    metrics = "".join(
        f'vllm:prefix_cache_{name}_total{{engine="0"}} {n}.0\n' for name, n in counters.items()
    )
    version = {"version": args.version}
    return {
        "vllm": listed | {"/version": version, "/metrics": metrics.encode()},
        "sglang": listed
        | {"/server_info": version | {"enable_deterministic_inference": args.deterministic}},
        "tgi": {"/info": version | {"router": "text-generation-router", "model_id": "m"}},
        "triton": {"/v2": version | {"name": "triton"}},
        "llama.cpp": listed | {"/props": {"build_info": args.version, "model_path": args.weights}},
        "ollama": {"/api/version": version, "/api/tags": {"models": [{"name": "m"}]}},
    }.get(args.api, listed)


ROUTES = {
    "openai": {"/v1/completions": openai, "/v1/chat/completions": openai},
    "vllm": {"/v1/completions": vllm, "/v1/chat/completions": vllm},
    "sglang": {"/generate": sglang, "/flush_cache": lambda body, run: run(None, 0)},
    "lmdeploy": {"/generate": lmdeploy, "/v1/chat/completions": lmdeploy_chat},
    "tgi": {"/generate": tgi},
    "triton": {
        "/v2/models/m/generate": triton,
        "/v2/repository/index": lambda body, run: [{"name": "m"}],
    },
    "ollama": {"/api/generate": ollama},
    "llama.cpp": {"/completion": llama_cpp, "/v1/chat/completions": llama_cpp_chat},
}
