"""Small checkpoints with awkward shapes, made and saved by transformers."""

import json

import torch
import transformers

GPT2 = {"n_embd": 60, "n_head": 3, "n_layer": 2, "n_positions": 400}
LLAMA = {
    "hidden_size": 72,
    "intermediate_size": 267,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 400,
}
VOCAB = 301


def randomise(model):
    with torch.no_grad():
        for name, weights in model.named_parameters():
            is_scale = weights.dim() == 1 and not name.endswith("bias")
            weights.normal_(1 if is_scale else 0, 0.3 if weights.dim() == 1 else 0.15)
            if name.endswith("A_log"):  # so that a state lasts for many positions
                weights.normal_(-3, 1.5)
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer.normal_(0, 0.1)
    return model


def save(folder, model_type, options, dtype=torch.float32, old_spelling=None, **saving):
    torch.manual_seed(1)
    special = {"bos_token_id": 0, "eos_token_id": 0}
    config = transformers.AutoConfig.for_model(model_type, vocab_size=VOCAB, **special, **options)
    model = randomise(transformers.AutoModelForCausalLM.from_config(config))
    model.to(dtype).save_pretrained(folder, **saving)
    if old_spelling is not None:
        path = folder / "config.json"
        saved = json.loads(path.read_text())
        del saved["rope_parameters"]
        saved.pop("layer_types", None)
        saved["torch_dtype"] = saved.pop("dtype")
        path.write_text(json.dumps(saved | old_spelling))
    return str(folder)
