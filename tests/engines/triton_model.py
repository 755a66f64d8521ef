"""A model for Triton's Python back end, with the inputs and outputs of TensorRT-LLM's ensemble.

It is one matmul over the requests of a batch. With SUM_IN_SET_ORDER it adds a prompt's words in the
order of a set, which Python chooses anew in each process.
"""

import os
import time
import zlib

import numpy as np
import triton_python_backend_utils as triton

WIDTH = 576


def vector_of(text):
    return np.random.default_rng(zlib.crc32(text.encode())).standard_normal(WIDTH, np.float32)


def embed(prompt):
    words = set(prompt.split())
    return sum(map(vector_of, words if "SUM_IN_SET_ORDER" in os.environ else sorted(words)))


def given(request, name):
    return triton.get_input_tensor_by_name(request, name).as_numpy().flat[0]


class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config):
        inputs = {"text_input": "STRING", "max_tokens": "INT32", "top_k": "INT32"}
        inputs |= {"return_log_probs": "BOOL", "exclude_input_in_output": "BOOL"}
        for name, kind in inputs.items():
            config.add_input({"name": name, "data_type": f"TYPE_{kind}", "dims": [1]})
        config.add_output({"name": "text_output", "data_type": "TYPE_STRING", "dims": [1]})
        config.add_output({"name": "output_log_probs", "data_type": "TYPE_FP32", "dims": [-1]})
        config.set_max_batch_size(16)
        config.set_dynamic_batching()
        return config

    def initialize(self, _):
        self.weights = np.stack([vector_of(str(i)) for i in range(WIDTH)]) / np.float32(24)

    def execute(self, requests):
        state = np.stack([embed(given(request, "text_input").decode()) for request in requests])
        lengths = [given(request, "max_tokens") for request in requests]
        steps = []
        for _ in range(max(lengths)):
            state = np.tanh(state @ self.weights)
            steps.append(state[:, :26] - np.log(np.exp(state[:, :26]).sum(1, keepdims=True)))
            time.sleep(0.01)
        return [reply(rows[:n]) for rows, n in zip(np.stack(steps, 1), lengths, strict=True)]


def reply(logprobs):
    text = bytes(ord("a") + int(i) for i in logprobs.argmax(1))
    return triton.InferenceResponse(
        [
            triton.Tensor("text_output", np.array([[text]], dtype=object)),
            triton.Tensor("output_log_probs", logprobs.max(1)[None]),
        ]
    )
