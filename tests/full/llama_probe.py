"""What the tests of the llama-server probe need: small models, a server that takes orders, a reader
of recordings, and a library that plants bugs."""

import contextlib
import json
import os
import socket
import struct
import subprocess
import time
import urllib.request
from dataclasses import dataclass, field

import gguf
import llama_cpp
import numpy
from conftest import BUILD

PROBE = BUILD / "llama-server-probe.so"
WIDTH, MLP_WIDTH, HEADS, KV_HEADS, HEAD_SIZE, VOCAB, WINDOW = 256, 512, 4, 2, 64, 256, 8
FIRST_WORD = 132  # after 3 special tokens, the ASCII bytes and the space
ABSENT = 2**64 - 1


def prompt(seed, length):
    return [1, *map(int, numpy.random.default_rng(seed).integers(FIRST_WORD, VOCAB, length - 1))]


def write_model(path, architecture="llama", dtype="F32", experts=0):
    """Writes one with random weights, and returns those as transformers would hold them."""
    n_layers = 6 if architecture == "gemma3" else 2  # its sixth is the first without a window
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_context_length(2048)
    writer.add_block_count(n_layers)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(MLP_WIDTH)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    words = [f"▁w{i}" for i in range(FIRST_WORD, VOCAB)]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(
        ["<unk>", "<s>", "</s>", *(f"<0x{i:02X}>" for i in range(128)), "▁", *words]
    )
    writer.add_token_types([2, 3, 3] + [6] * 128 + [1] * (len(words) + 1))
    writer.add_token_scores([0.0] * VOCAB)

    keys = KV_HEADS * HEAD_SIZE
    layer = {"attn_norm": [WIDTH], "attn_q": [WIDTH, WIDTH], "attn_k": [keys, WIDTH]}
    layer |= {"attn_v": [keys, WIDTH], "attn_output": [WIDTH, WIDTH], "ffn_norm": [WIDTH]}
    mlp = {"gate": [MLP_WIDTH, WIDTH], "up": [MLP_WIDTH, WIDTH], "down": [WIDTH, MLP_WIDTH]}
    if experts:
        writer.add_expert_count(experts)
        writer.add_expert_used_count(2)
        layer["ffn_gate_inp"] = [experts, WIDTH]
        layer |= {f"ffn_{name}_exps": [experts, *shape] for name, shape in mlp.items()}
    else:
        layer |= {f"ffn_{name}": shape for name, shape in mlp.items()}
    if architecture == "gemma3":
        writer.add_sliding_window(WINDOW)
        layer |= {"attn_q_norm": [HEAD_SIZE], "attn_k_norm": [HEAD_SIZE]}
        layer |= {"post_attention_norm": [WIDTH], "post_ffw_norm": [WIDTH]}
    shapes = {"token_embd": [VOCAB, WIDTH], "output_norm": [WIDTH], "output": [VOCAB, WIDTH]}
    shapes |= {f"blk.{i}.{name}": shape for i in range(n_layers) for name, shape in layer.items()}

    random, weights = numpy.random.default_rng(1), {}
    for name, shape in shapes.items():
        mean, spread = (1, 0.2) if len(shape) == 1 else (0, shape[-1] ** -0.5)
        w = weights[name] = random.normal(mean, spread, shape).astype(numpy.float32)
        if architecture == "llama" and name.endswith(("attn_q", "attn_k")):
            w = w.reshape(-1, 2, HEAD_SIZE // 2, WIDTH).swapaxes(1, 2).reshape(shape)
        stored = gguf.GGMLQuantizationType["F32" if len(shape) == 1 else dtype]
        writer.add_tensor(f"{name}.weight", gguf.quantize(w, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return weights


def command(model, port, *flags):
    program = llama_cpp.install() / "bin" / "llama-server"
    words = [program, "-m", model, "--host", "127.0.0.1", "--port", port, "-t", 1, "-c", 2048]
    return [str(word) for word in (*words, *flags)]


@dataclass
class Row:
    request: int  # that computed it
    token: int
    step: int
    fingerprints: dict
    values: dict


@dataclass
class Recording:
    answers: list
    report: dict
    taps: list = field(default_factory=list)
    requests: dict = field(default_factory=dict)  # each one's rows, by position

    def read(self, data):
        at, slots, pending, step = 16, {}, {}, None
        while at < len(data):
            kind, size = struct.unpack_from("<QQ", data, at)
            body, at = data[at + 16 : at + 16 + size], at + 16 + size + -size % 8
            fields = struct.unpack_from(f"<{min(size // 4, 6)}i", body)
            if kind == 1:
                self.taps = json.loads(body)["taps"]
                names = [tap["name"] for tap in self.taps]
            elif kind == 2:
                step = fields[0]
            elif kind == 3:
                request, position, token, slot, place, _ = fields
                words = dict(
                    zip(names, struct.unpack_from(f"<{len(names)}Q", body, 24), strict=True)
                )
                slots[slot] = Row(request, token, step, words, pending.pop(place, {}))
                self.extend(request, position, [slots[slot]])
            elif kind == 4:
                request, position, slot, count = fields
                self.extend(request, position, [slots[slot + i] for i in range(count)])
            elif kind == 5:
                del self.requests[fields[0]][fields[1] :]
            elif kind == 6:
                pending.setdefault(fields[1], {})[names[fields[0]]] = numpy.frombuffer(
                    body[8:], "f"
                )
        assert kind == 0
        return self

    def extend(self, request, position, rows):
        assert len(self.requests.setdefault(request, [])) == position
        self.requests[request] += rows

    def of(self, tokens):
        """The rows of each request that starts with these."""
        return [r for r in self.requests.values() if [x.token for x in r[: len(tokens)]] == tokens]


class Server:
    def __init__(self, folder, model, *flags, preload=(PROBE,), env=None):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        self.folder, self.url, self.n_orders = folder, f"http://127.0.0.1:{port}", 0
        variables = {"LD_PRELOAD": ":".join(map(str, preload)), "DETCHECK_PROBE": str(folder)}
        with open(folder / "log", "w") as log:
            self.process = subprocess.Popen(
                command(model, port, *flags), env=os.environ | variables | (env or {}), stderr=log
            )

    def __enter__(self):
        while self.process.poll() is None:
            with contextlib.suppress(OSError), urllib.request.urlopen(f"{self.url}/health"):
                return self
            time.sleep(0.02)
        raise AssertionError((self.folder / "log").read_text())

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def ask(self, *prompts, n=6, **fields):
        """Prompts that come in one request start in one batch. Returns each one's reply."""
        body = {"prompt": prompts, "n_predict": n, "temperature": 0, "n_probs": 1}
        body |= {"cache_prompt": False, "ignore_eos": True, "return_tokens": True} | fields
        with urllib.request.urlopen(f"{self.url}/completion", json.dumps(body).encode()) as reply:
            answers = json.load(reply)
        return [
            (a["tokens"], [t["logprob"] for t in a.get("completion_probabilities", [])])
            for a in (answers if isinstance(answers, list) else [answers])
        ]

    def order(self, verb, *lines):
        self.n_orders += 1
        return order(self.folder, self.n_orders, verb, *lines)

    def record(self, lines, *batches, **fields):
        name = f"recording-{self.n_orders}"
        assert "error" not in self.order("begin", f"recording {name}", *lines)
        answers = [answer for batch in batches for answer in self.ask(*batch, **fields)]
        made = Recording(answers, self.order("end"))
        return made if "error" in made.report else made.read((self.folder / name).read_bytes())


def order(folder, number, verb, *lines):
    (folder / "draft").write_text("".join(f"{x}\n" for x in (f"id {number}", f"do {verb}", *lines)))
    (folder / "draft").replace(folder / "order")
    for _ in range(10_000):
        time.sleep(0.003)
        with contextlib.suppress(FileNotFoundError):
            reply = json.loads((folder / "reply").read_text())
            if reply.pop("id") == str(number):
                return reply
    raise AssertionError(f"no reply to {verb}")


# Each bug strikes the batches that have several requests, with or without the probe. All batches
# are slowed, so that requests overlap even on a very small model.
BUGS = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <llama.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(name) *)dlsym(RTLD_NEXT, #name))

static bool is_mixed;

static bool strikes(const char *bug)
{
    return is_mixed && !strcmp(getenv("BUG"), bug);
}

int32_t llama_decode(struct llama_context *context, llama_batch batch)
{
    is_mixed = batch.seq_id && batch.seq_id[0][0] != batch.seq_id[batch.n_tokens - 1][0];
    usleep(4000);
    return REAL(llama_decode)(context, batch);
}

static void leak(struct ggml_tensor *t, float share)
{
    float *x = t->data;
    for (int64_t i = 0, n = ggml_nelements(t); i < n; i++)
        x[i] += share * x[(i + t->ne[0]) % n];
}

void ggml_compute_forward_mul_mat(const void *params, struct ggml_tensor *t)
{
    REAL(ggml_compute_forward_mul_mat)(params, t);
    if (strikes("matmul") && !strcmp(t->name, "ffn_up-0")) leak(t, atof(getenv("SHARE")));
}

void ggml_compute_forward_glu(const void *params, struct ggml_tensor *t)
{
    REAL(ggml_compute_forward_glu)(params, t);
    if (strikes("activation") && !strcmp(t->name, "ffn_swiglu-0")) leak(t, atof(getenv("SHARE")));
}

enum ggml_status ggml_backend_sched_graph_compute_async(ggml_backend_sched_t scheduler,
                                                        struct ggml_cgraph *graph)
{
    struct ggml_tensor *mask = ggml_graph_get_tensor(graph, "attn_inp_kq_mask");
    for (int row = 0; strikes("mask") && row < mask->ne[1]; row++) {
        float *cell = (float *)mask->data + row * mask->ne[0];
        while (*cell != -INFINITY)
            cell++;
        *cell = 0; /* it sees one more */
    }
    for (int i = 0; strikes("cell") && i < ggml_graph_n_nodes(graph); i++) {
        struct ggml_tensor *t = ggml_graph_node(graph, i);
        if (t->op != GGML_OP_SET_ROWS) continue;
        int64_t *cells = t->src[1]->data, n = t->src[1]->ne[0], first = cells[0];
        memmove(cells, cells + 1, (n - 1) * sizeof *cells); /* keys go to the next row's cell */
        cells[n - 1] = first;
        break;
    }
    return REAL(ggml_backend_sched_graph_compute_async)(scheduler, graph);
}
"""


def compile_library(path, source):
    include = llama_cpp.install() / "include"
    compiler = [os.environ.get("CC", "cc"), "-O1", "-Wall", "-Werror", "-shared", "-fPIC"]
    words = [*compiler, f"-I{include}", "-o", path, "-x", "c", "-", "-ldl"]
    subprocess.run(words, input=source, text=True, check=True)
    return path
