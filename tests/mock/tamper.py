"""Ways in which an OpenAI-style chat reply can be unusual, or can change under load."""


def tamper(reply, how, is_busy):
    choice = reply["choices"][0]
    message, entries = choice["message"], choice["logprobs"]["content"]
    if how == "tool":
        call = {"name": "pay", "arguments": f'{{"usd": {900 if is_busy else 100}}}'}
        message["tool_calls"] = [{"id": reply["id"], "type": "function", "function": call}]
    elif how == "steady-tool":
        message["tool_calls"] = [{"id": reply["id"], "function": {"name": "pay"}}]
    elif how == "reasoning":
        message["reasoning_content"] = "Add them." if is_busy else "Let me think."
    elif how == "only-reasoning":
        message |= {"content": None, "reasoning_content": message["content"]}
    elif how == "nul":
        entries[0]["token"] = entries[0]["top_logprobs"][1]["token"] = "\0\ud800"
    elif how == "drawn":
        entries[1]["top_logprobs"][1]["logprob"] = entries[1]["logprob"] / 2
    elif how == "error":
        reply["error"] = {"message": "out of memory"}
    elif how == "first-token":
        del entries[1:]
        message["content"] += "!" * is_busy
    elif not is_busy:
        return
    elif how == "text":
        message["content"] += "!"
    elif how == "runner-up":
        entries[1]["top_logprobs"][1]["logprob"] -= 1
    elif how == "other-runner-up":
        entries[1]["top_logprobs"][1]["token"] = "?"
    elif how == "finish":
        choice["finish_reason"] = "content_filter"
    elif how in ("null", "floor"):
        entries[1]["logprob"] = None if how == "null" else -9999.0
    elif how == "no-logprobs":
        choice["logprobs"] = None
    elif how == "extra":
        entries.extend(entries[:3])
