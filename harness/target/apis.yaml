# What each kind of server is sent, and where its reply has what.
#
# A route's `fields` say where each key of a request goes; a key that is not there cannot be sent.
# `always`, `greedy`, `sampling`, `scoring` (for prompt logprobs), `cold` and `warm` are added to the
# body where they apply. In `reply`, a path goes through keys and indices, * takes every element and
# ? the first member; of several paths the first that leads somewhere counts.

openai:
  health: /v1/models
  completion: &openai-completion
    path: /v1/completions
    fields: &openai-fields
      {model: model, prompt: prompt, ids: prompt, max_tokens: max_tokens, temperature: temperature,
       top_p: top_p, seed: seed, stop: stop, presence_penalty: presence_penalty,
       frequency_penalty: frequency_penalty}
    always: {logprobs: 2}
    greedy: {temperature: 0}
    reply: &openai-reply
      text: [choices.0.text, choices.0.message.content]
      output_ids: [choices.0.token_ids, choices.0.logprobs.content.*.id]
      pieces: [choices.0.logprobs.content.*.token, choices.0.logprobs.tokens]
      logprobs: [choices.0.logprobs.content.*.logprob, choices.0.logprobs.token_logprobs]
      top: [choices.0.logprobs.content.*.top_logprobs, choices.0.logprobs.top_logprobs]
      finish: choices.0.finish_reason
      prompt_tokens: usage.prompt_tokens
      output_tokens: usage.completion_tokens
      cached_tokens: [usage.prompt_tokens_details.cached_tokens, timings.cache_n]
      prompt_ids: [choices.0.prompt_token_ids, prompt_token_ids]
      prompt_logprobs: choices.0.prompt_logprobs.*.?.logprob
      version: system_fingerprint
  chat: &openai-chat
    path: /v1/chat/completions
    fields: &openai-chat-fields
      {model: model, messages: messages, max_tokens: max_tokens, temperature: temperature,
       top_p: top_p, seed: seed, stop: stop, presence_penalty: presence_penalty,
       frequency_penalty: frequency_penalty, tools: tools, chat_template_kwargs: chat_template_kwargs}
    always: {logprobs: true, top_logprobs: 2}
    greedy: {temperature: 0}
    reply: *openai-reply

# Its reset route exists in development mode only. A salt keeps a request from all earlier blocks.
vllm:
  health: /health
  version: {path: /version, reply: version}
  completion:
    <<: *openai-completion
    fields: {<<: *openai-fields, top_k: top_k, repetition_penalty: repetition_penalty,
             ignore_eos: ignore_eos, stop_ids: stop_token_ids, salt: cache_salt}
    always: {logprobs: 2, return_token_ids: true, repetition_penalty: 1}
    scoring: {prompt_logprobs: 0}
  chat:
    <<: *openai-chat
    fields: {<<: *openai-chat-fields, top_k: top_k, repetition_penalty: repetition_penalty,
             ignore_eos: ignore_eos, stop_ids: stop_token_ids, salt: cache_salt}
    always: {logprobs: true, top_logprobs: 2, return_token_ids: true, repetition_penalty: 1}

sglang:
  health: /health
  version: {path: /get_server_info, reply: version}
  reset: {path: /flush_cache}
  completion:
    path: /generate
    fields:
      {prompt: text, ids: input_ids, max_tokens: sampling_params.max_new_tokens,
       temperature: sampling_params.temperature, top_k: sampling_params.top_k,
       top_p: sampling_params.top_p, seed: sampling_params.sampling_seed, stop: sampling_params.stop,
       stop_ids: sampling_params.stop_token_ids, ignore_eos: sampling_params.ignore_eos,
       presence_penalty: sampling_params.presence_penalty,
       frequency_penalty: sampling_params.frequency_penalty,
       repetition_penalty: sampling_params.repetition_penalty}
    always: {return_logprob: true, top_logprobs_num: 2}
    greedy: {sampling_params: {temperature: 0}}
    scoring: {logprob_start_len: 0}
    reply: &generate-reply
      text: text
      output_ids: [meta_info.output_token_logprobs.*.1, output_ids]
      logprobs: meta_info.output_token_logprobs.*.0
      top: meta_info.output_top_logprobs
      finish: meta_info.finish_reason.type
      prompt_tokens: meta_info.prompt_tokens
      cached_tokens: meta_info.cached_tokens
      prompt_ids: meta_info.input_token_logprobs.*.1
      prompt_logprobs: meta_info.input_token_logprobs.*.0
  chat:
    <<: *openai-chat
    fields: {<<: *openai-chat-fields, top_k: top_k, repetition_penalty: repetition_penalty,
             ignore_eos: ignore_eos, stop_ids: stop_token_ids}

# It refuses a temperature of 0 and a top_p of 1, and its chat misreads presence_penalty.
tgi:
  health: /health
  version: {path: /info, reply: version}
  completion:
    path: /generate
    fields:
      {prompt: inputs, max_tokens: parameters.max_new_tokens, temperature: parameters.temperature,
       top_k: parameters.top_k, top_p: parameters.top_p, seed: parameters.seed, stop: parameters.stop,
       repetition_penalty: parameters.repetition_penalty,
       frequency_penalty: parameters.frequency_penalty}
    always: {parameters: {details: true, top_n_tokens: 2}}
    greedy: {parameters: {do_sample: false}}
    sampling: {parameters: {do_sample: true}}
    reply:
      text: generated_text
      output_ids: details.tokens.*.id
      pieces: details.tokens.*.text
      logprobs: details.tokens.*.logprob
      top: details.top_tokens
      finish: details.finish_reason
  chat:
    <<: *openai-chat
    fields: {model: model, messages: messages, max_tokens: max_tokens, temperature: temperature,
             top_p: top_p, seed: seed, stop: stop, frequency_penalty: frequency_penalty, tools: tools}

# It always samples, so greedy is a top_k of 1.
lmdeploy:
  health: /health
  completion:
    path: /generate
    fields: {prompt: prompt, ids: input_ids, max_tokens: max_tokens, temperature: temperature,
             top_k: top_k, top_p: top_p, stop: stop, stop_ids: stop_token_ids, ignore_eos: ignore_eos,
             repetition_penalty: repetition_penalty}
    always: {return_logprob: true}
    greedy: {top_k: 1}
    reply: *generate-reply
  chat:
    <<: *openai-chat
    needs_model: true
    fields: {<<: *openai-chat-fields, top_k: top_k, repetition_penalty: repetition_penalty,
             ignore_eos: ignore_eos}
    always: {logprobs: true, top_logprobs: 2, return_token_ids: true}
    greedy: {top_k: 1}
    reply: {<<: *openai-reply, output_ids: choices.0.message.gen_tokens}

# TensorRT-LLM's ensemble. It gives logprobs only if some sampling field is set.
triton:
  health: /v2/health/ready
  version: {path: /v2, reply: version}
  completion:
    path: /v2/models/%s/generate
    needs_model: true
    fields: {prompt: text_input, max_tokens: max_tokens, temperature: temperature, top_k: top_k,
             top_p: top_p, seed: seed, stop: stop_words, presence_penalty: presence_penalty,
             frequency_penalty: frequency_penalty, repetition_penalty: repetition_penalty}
    always: {return_log_probs: true, exclude_input_in_output: true}
    greedy: {top_k: 1}
    reply: {text: text_output, logprobs: output_log_probs}

llama.cpp:
  health: /health
  version: {path: /props, reply: build_info}
  tokenize: {path: /tokenize, field: content, always: {add_special: true}, reply: tokens}
  completion:
    path: /completion
    fields: {model: model, prompt: prompt, ids: prompt, max_tokens: n_predict, temperature: temperature,
             top_k: top_k, top_p: top_p, seed: seed, stop: stop, ignore_eos: ignore_eos,
             presence_penalty: presence_penalty, frequency_penalty: frequency_penalty,
             repetition_penalty: repeat_penalty}
    always: {n_probs: 2, return_tokens: true, repeat_penalty: 1}
    <<: &llama-modes
      greedy: {temperature: 0}
      sampling: {top_k: 0, top_p: 1, min_p: 0}
      cold: {cache_prompt: false}
      warm: {cache_prompt: true}
    reply:
      text: content
      output_ids: tokens
      logprob_ids: completion_probabilities.*.id
      pieces: completion_probabilities.*.token
      logprobs: completion_probabilities.*.logprob
      top: completion_probabilities.*.top_logprobs
      finish: stop_type
      prompt_tokens: tokens_evaluated
      cached_tokens: timings.cache_n
      milliseconds: timings.predicted_ms
  chat:
    <<: [*llama-modes, *openai-chat]
    fields: {<<: *openai-chat-fields, top_k: top_k, repetition_penalty: repeat_penalty, ignore_eos: ignore_eos}
    always: {logprobs: true, top_logprobs: 2, repeat_penalty: 1}
    reply: {<<: *openai-reply, milliseconds: timings.predicted_ms}

# Its cache goes only with the model, so the reset unloads that.
ollama:
  health: /api/version
  version: {path: /api/version, reply: version}
  reset: {path: /api/generate, always: {keep_alive: 0}, needs_model: true}
  completion: &ollama
    path: /api/generate
    needs_model: true
    fields: &ollama-fields
      {model: model, prompt: prompt, max_tokens: options.num_predict, temperature: options.temperature,
       top_k: options.top_k, top_p: options.top_p, seed: options.seed, stop: options.stop,
       presence_penalty: options.presence_penalty, frequency_penalty: options.frequency_penalty,
       repetition_penalty: options.repeat_penalty}
    always: {raw: true, stream: false, logprobs: true, top_logprobs: 2, options: {repeat_penalty: 1}}
    greedy: {options: {temperature: 0}}
    reply:
      text: [response, message.content]
      pieces: logprobs.*.token
      logprobs: logprobs.*.logprob
      top: logprobs.*.top_logprobs
      finish: done_reason
  chat:
    <<: *ollama
    path: /api/chat
    fields: {<<: *ollama-fields, messages: messages, tools: tools}
    always: {stream: false, logprobs: true, top_logprobs: 2, options: {repeat_penalty: 1}}
