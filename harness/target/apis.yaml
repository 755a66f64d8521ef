# What each kind of server is sent, and where its reply has what.
#
# A route's `fields` say where each key of a request goes; a key that is not there cannot be sent.
# `always`, `greedy`, `sampling`, `scoring` (for prompt logprobs) and `cold` are added to the body
# where they apply. In `reply`, a path goes through keys and indices, * takes every element and
# ? the first member; of several paths the first that leads somewhere counts.
#
# The rest is about the server as a whole:
#
#   is             a reply by which it is recognised. They are tried in this file's order
#   models         where it names its models; the first list that is not empty counts
#   about          what it says of itself. With `entry`, the paths start at the model's entry in that list
#   deterministic  the flag or variable by which it promises equal results
#   counters       Prometheus counters of the tokens looked up in its prefix cache, and found there
#   remedies       launches that may make it reproducible, the cheapest first
#   probe          the variable that loads ours, one that may filter it out, and the flags for eager mode

openai:
  title: an OpenAI-style server
  health: /v1/models
  is: [{path: /v1/models, reply: data}]
  models: &openai-models [{path: /v1/models, reply: data.*.id}]
  about: [{path: /v1/models, entry: data, reply: {root: root, meta: meta}}]
  completion: &openai-completion
    path: /v1/completions
    fields: &openai-fields
      {model: model, prompt: prompt, ids: prompt, max_tokens: max_tokens, temperature: temperature,
       top_p: top_p, seed: seed, stop: stop, presence_penalty: presence_penalty,
       frequency_penalty: frequency_penalty}
    always: {logprobs: 2}
    greedy: {temperature: 0}
    reply: &openai-reply
      id: id
      message: choices.0.message
      choices: choices
      stop_reason: [choices.0.stop_reason, choices.0.matched_stop]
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
      milliseconds: [timings.predicted_ms, metrics.generation_time_ms]
      prompt_milliseconds: timings.prompt_ms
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
  title: vLLM
  health: /health
  is: [{path: /v1/models, reply: data.0.owned_by, value: vllm}]
  models: *openai-models
  about:
    - {path: /version, reply: {version: version}}
    - {path: /v1/models, entry: data, reply: {root: root, max_model_len: max_model_len}}
  deterministic: VLLM_BATCH_INVARIANT=1
  probe: {tested: vLLM 0.35.0, path: PYTHONPATH, filter: VLLM_PLUGINS, eager: [--enforce-eager],
          without_graphs: [-cc.cudagraph_mode=NONE]}
  counters: {path: /metrics, queries: "vllm:prefix_cache_queries_total", hits: "vllm:prefix_cache_hits_total"}
  remedies:
    - {flags: [--no-enable-prefix-caching]}
    - {env: {VLLM_BATCH_INVARIANT: 1}}
    - {flags: [--no-enable-prefix-caching], env: {VLLM_BATCH_INVARIANT: 1}}
    - {flags: [--no-enable-prefix-caching, --max-num-seqs, 1]}
  completion:
    <<: *openai-completion
    fields: {<<: *openai-fields, top_k: top_k, repetition_penalty: repetition_penalty,
             ignore_eos: ignore_eos, stop_ids: stop_token_ids, salt: cache_salt}
    always: {logprobs: 2, return_token_ids: true, repetition_penalty: 1}
    sampling: &uncut {top_k: -1, top_p: 1, min_p: 0}
    scoring: {prompt_logprobs: 0}
  chat:
    <<: *openai-chat
    fields: {<<: *openai-chat-fields, top_k: top_k, repetition_penalty: repetition_penalty,
             ignore_eos: ignore_eos, stop_ids: stop_token_ids, salt: cache_salt}
    always: {logprobs: true, top_logprobs: 2, return_token_ids: true, repetition_penalty: 1}
    sampling: *uncut

sglang:
  title: SGLang
  health: /health
  is: [{path: /v1/models, reply: data.0.owned_by, value: sglang}, {path: /model_info, reply: is_generation}]
  models: *openai-models
  about:
    - path: /server_info
      reply: &sglang-info
        {version: version, deterministic: enable_deterministic_inference, dtype: dtype,
         quantization: quantization, kv_cache_dtype: kv_cache_dtype, tp_size: tp_size,
         attention_backend: attention_backend}
    - {path: /get_server_info, reply: *sglang-info}
    - {path: /model_info, reply: {model_path: model_path, weight_version: weight_version}}
  deterministic: --enable-deterministic-inference
  probe: {tested: SGLang 1.0.1, path: PYTHONPATH, filter: SGLANG_PLUGINS,
          eager: [--disable-decode-cuda-graph, --disable-prefill-cuda-graph]}
  remedies:
    - {flags: [--disable-radix-cache]}
    - {flags: [--enable-deterministic-inference]}
    - {flags: [--enable-deterministic-inference, --disable-radix-cache]}
    - {flags: [--disable-radix-cache, --max-running-requests, 1]}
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
       repetition_penalty: sampling_params.repetition_penalty, salt: cache_salt}
    always: {return_logprob: true, top_logprobs_num: 2}
    greedy: {sampling_params: {temperature: 0}}
    sampling: {sampling_params: *uncut}
    scoring: {logprob_start_len: 0}
    reply: &generate-reply
      id: meta_info.id
      text: text
      output_ids: [meta_info.output_token_logprobs.*.1, output_ids]
      output_tokens: meta_info.completion_tokens
      stop_reason: meta_info.finish_reason.matched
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
             ignore_eos: ignore_eos, stop_ids: stop_token_ids, salt: cache_salt}
    always: {logprobs: true, top_logprobs: 2, return_token_ids: true, return_prompt_token_ids: true,
             return_meta_info: true}
    sampling: *uncut
    reply:
      <<: *openai-reply
      output_ids: choices.0.response_token_ids
      cached_tokens: [choices.0.meta_info.cached_tokens, usage.prompt_tokens_details.cached_tokens]

# It refuses a temperature of 0 and a top_p of 1, and its chat misreads presence_penalty.
tgi:
  title: TGI
  health: /health
  is: [{path: /info, reply: router, value: text-generation-router}]
  models: [{path: /info, reply: model_id}]
  about: [{path: /info, reply: {version: version, model_id: model_id, model_sha: model_sha}}]
  remedies:
    - {env: {PREFIX_CACHING: 0}}
    - {flags: [--max-batch-size, 1], env: {PREFIX_CACHING: 0}}
  completion:
    path: /generate
    <<: &tgi-quirks {refuses: {top_p: 1}, milliseconds_header: x-inference-time}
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
    <<: [*tgi-quirks, *openai-chat]
    fields: {model: model, messages: messages, max_tokens: max_tokens, temperature: temperature,
             top_p: top_p, seed: seed, stop: stop, frequency_penalty: frequency_penalty, tools: tools}

# It always samples, so greedy is a top_k of 1. It gives logprobs only if started with --logprobs-mode.
lmdeploy:
  title: lmdeploy
  health: /health
  is: [{path: /v1/models, reply: data.0.owned_by, value: lmdeploy}]
  models: *openai-models
  about: [{path: /v1/models, entry: data, reply: {root: root}}]
  remedies:
    - {flags: [--max-batch-size, 1]}
  completion:
    path: /generate
    fields: {prompt: prompt, ids: input_ids, max_tokens: max_tokens, temperature: temperature,
             top_k: top_k, top_p: top_p, stop: stop, stop_ids: stop_token_ids, ignore_eos: ignore_eos,
             repetition_penalty: repetition_penalty}
    always: {return_logprob: true, top_logprobs_num: 2, repetition_penalty: 1}
    greedy: {top_k: 1}
    sampling: &lmdeploy-uncut {top_k: 0, top_p: 1, min_p: 0}
    reply: *generate-reply
  chat:
    <<: *openai-chat
    needs_model: true
    fields: {<<: *openai-chat-fields, top_k: top_k, repetition_penalty: repetition_penalty,
             ignore_eos: ignore_eos}
    always: {logprobs: true, top_logprobs: 2, return_token_ids: true, repetition_penalty: 1}
    greedy: {top_k: 1}
    sampling: *lmdeploy-uncut
    reply: {<<: *openai-reply, output_ids: choices.0.output_ids}

# TensorRT-LLM's ensemble. It gives logprobs only if some sampling field is set.
triton:
  title: Triton
  health: /v2/health/ready
  is: [{path: /v2, reply: name, value: triton}]
  models:
    - {path: /v2/models/ensemble, reply: name}
    - {path: /v2/repository/index, body: {ready: true}, reply: "*.name"}
  about:
    - {path: /v2, reply: {version: version}}
    - {path: /v2/models/%s, reply: {model_versions: versions, platform: platform}}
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
  title: llama-server
  probe: {tested: llama.cpp 9222, path: LD_PRELOAD}
  health: /health
  is: [{path: /v1/models, reply: data.0.owned_by, value: llamacpp}, {path: /props, reply: total_slots}]
  models: *openai-models
  about:
    - {path: /props, reply: {version: build_info, model_path: model_path, slots: total_slots}}
    - {path: /v1/models, entry: data, reply: {parameters: meta.n_params, bytes: meta.size}}
  remedies:
    - {flags: [--no-cache-prompt]}
    - {flags: [--parallel, 4, --flash-attn, "off", --ubatch-size, 16]}
    - {flags: [--parallel, 1, --no-cache-prompt]}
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
      output_tokens: tokens_predicted
      stop_reason: stopping_word
      milliseconds: timings.predicted_ms
      prompt_milliseconds: timings.prompt_ms
  chat:
    <<: [*llama-modes, *openai-chat]
    fields: {<<: *openai-chat-fields, top_k: top_k, repetition_penalty: repeat_penalty, ignore_eos: ignore_eos}
    always: {logprobs: true, top_logprobs: 2, repeat_penalty: 1}

# Its cache goes only with the model, so the reset unloads that.
ollama:
  title: ollama
  health: /api/version
  is: [{path: /api/tags, reply: models}]
  models: [{path: /api/ps, reply: models.*.name}, {path: /api/tags, reply: models.*.name}]
  about:
    - {path: /api/version, reply: {version: version}}
    - {path: /api/tags, entry: models, reply: {digest: digest, quantization: details.quantization_level}}
  remedies:
    - {env: {OLLAMA_NUM_PARALLEL: 1}}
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
    sampling: {options: {top_k: 0, top_p: 1, min_p: 0}}
    reply:
      text: [response, message.content]
      message: message
      thinking: thinking
      prompt_tokens: prompt_eval_count
      output_tokens: eval_count
      nanoseconds: eval_duration
      prompt_nanoseconds: prompt_eval_duration
      pieces: logprobs.*.token
      logprobs: logprobs.*.logprob
      top: logprobs.*.top_logprobs
      finish: done_reason
  chat:
    <<: *ollama
    path: /api/chat
    fields: {<<: *ollama-fields, messages: messages, tools: tools}
    always: {stream: false, logprobs: true, top_logprobs: 2, options: {repeat_penalty: 1}}
