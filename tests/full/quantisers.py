"""Makes a checkpoint quantised, and beside it a twin with what an oracle dequantises from it.

A quantiser takes a weight, and returns the module's tensors and the oracle's values.
"""

import json
import shutil

import safetensors.torch
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.utils import calculate_qparams
from transformers.integrations.finegrained_fp8 import _dequantize_fp8_weight
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

FP8 = torch.float8_e4m3fn


def scheme_of(preset, **weights):
    scheme = preset_name_to_scheme(preset, ["Linear"]).model_copy(deep=True)
    scheme.weights = QuantizationArgs(**scheme.weights.model_dump() | weights)
    if preset == "FP8_BLOCK":
        scheme.weights.block_structure, scheme.input_activations.group_size = [16, 32], 32
    return scheme


def runs_of(weight, args):
    """The weights that share a scale, in the last dimension."""
    if args.strategy == "tensor":
        return weight.reshape(1, -1)
    if args.strategy == "block":
        rows, columns = args.block_structure
        blocks = weight.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
        return blocks.transpose(1, 2).flatten(2)
    return weight.unflatten(1, (-1, args.group_size or weight.shape[1]))


def compressed(preset, form, **weights):
    """compressed-tensors goes both ways."""
    scheme = scheme_of(preset, **weights)
    args, inputs = scheme.weights, scheme.input_activations
    compressor = BaseCompressor.get_value_from_registry(form)

    def quantise(weight):
        state, runs = {"weight": weight}, runs_of(weight, args)
        whole = 448 * 6 / weight.abs().max().reshape(1) if form.startswith("nvfp4") else None
        scales = calculate_qparams(runs.amin(-1), runs.amax(-1), args, whole)
        state["weight_scale"], state["weight_zero_point"] = scales
        if whole is not None:
            state["weight_global_scale"] = whole
        if inputs and inputs.dynamic == "local":
            state["input_global_scale"] = torch.tensor([300.0])
        if inputs and not inputs.dynamic:
            state["input_scale"] = torch.tensor([0.011])
        state = compressor.compress(state, scheme)
        back = compressor.decompress(state, scheme)
        if "fp4" not in form:
            return state, back["weight"]
        levels = unpack_fp4_from_uint8(state["weight_packed"], *weight.shape, dtype=torch.float32)
        scale = back["weight_scale"].float()  # `back` has the weights only in bf16
        return state, dequantize(levels, scale, args=args, global_scale=whole, dtype=torch.float32)

    group = json.loads(scheme.model_dump_json())
    config = {"quant_method": "compressed-tensors", "format": form}
    return quantise, config | {"config_groups": {"group_0": group}}


def fp8(block=None, activations="dynamic", **more):
    """transformers dequantises it."""

    def quantise(weight):
        grid = [-(-n // size) for n, size in zip(weight.shape[-2:], block or [], strict=False)]
        scale = (torch.rand([*weight.shape[:-2], *grid]) + 1) / 600
        codes = (weight * 400).clamp(-448, 448).to(FP8)
        state = {"weight": codes, "weight_scale_inv" if block else "weight_scale": scale}
        if activations == "static":
            state["input_scale"] = torch.tensor(0.011)
        return state, _dequantize_fp8_weight(codes, scale, block, torch.float32)

    config = {"quant_method": "fp8", "activation_scheme": activations, "weight_block_size": block}
    return quantise, config | more


def random_words(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def awq(group):
    """compressed-tensors' converter unpacks it."""

    def quantise(weight):
        n, k = weight.shape
        state = {"qweight": random_words(k, n // 8), "qzeros": random_words(k // group, n // 8)}
        state["scales"] = (torch.rand(k // group, n) / 30).half()
        unpacked = AutoAWQConverter.unpack_awq(state["qweight"], state["qzeros"], 4)
        codes, zeros = (x & 15 for x in AutoAWQConverter.reverse_awq_order(*unpacked, 4))
        args = scheme_of("W4A16_ASYM", group_size=group).weights
        return state, dequantize(codes.T, state["scales"].T.float(), zeros.T, args)

    return quantise, {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm"}


def gptq(group, version="gptq", is_scattered=False):
    """No oracle that installs here reads it; compressed-tensors only packs the words."""

    def quantise(weight):
        n, k = weight.shape
        size = group if group > 0 else k
        groups = (torch.randperm(k) if is_scattered else torch.arange(k)) // size
        codes, zeros = torch.randint(16, (k, n)), torch.randint(1, 16, (-(-k // size), n))
        stored = zeros - int(version == "gptq")
        state = {
            "qweight": pack_to_int32((codes - 8).to(torch.int8), 4, packed_dim=0),
            "qzeros": pack_to_int32((stored - 8).to(torch.int8), 4),
            "scales": (torch.rand(zeros.shape) / 30).half(),
            "g_idx": groups.int(),
            "bias": torch.zeros(n).half(),
        }
        return state, ((codes - zeros[groups]) * state["scales"].float()[groups]).T

    config = {"quant_method": "gptq", "bits": 4, "group_size": group, "desc_act": is_scattered}
    return quantise, config | {"checkpoint_format": version}


def modelopt_nvfp4():
    """Its older checkpoints have no quantization_config."""

    def quantise(weight):
        n, k = weight.shape
        state = {"weight": torch.randint(256, (n, k // 2), dtype=torch.uint8)}
        state["weight_scale"] = (torch.rand(n, k // 16) * 448).to(FP8)
        state |= {"weight_scale_2": torch.tensor(1.7e-4), "input_scale": torch.tensor(1 / 256)}
        levels = unpack_fp4_from_uint8(state["weight"], n, k, dtype=torch.float32)
        scale = state["weight_scale"].float() * state["weight_scale_2"]
        return state, levels * scale.repeat_interleave(16, 1)

    return quantise, None


def gpt_oss_mxfp4():
    """transformers dequantises it."""

    def quantise(weight):
        n_experts, k, n = weight.shape
        blocks = torch.randint(256, (n_experts, n, k // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
        values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return {"weight_blocks": blocks, "weight_scales": scales}, values

    return quantise, {"quant_method": "mxfp4"}


def is_linear(name, tensor):
    is_gate = name.endswith(("gate.weight", "in_proj_a.weight", "in_proj_b.weight"))
    is_matrix = (tensor.dim() == 2 and name.endswith("weight")) or is_stacked(name, tensor)
    return ".layers." in name and is_matrix and not is_gate


def is_stacked(name, tensor):
    return name.endswith(("experts.gate_up_proj", "experts.down_proj"))


def convert(twin, folder, method, chooses=is_linear):
    """`twin` has plain weights before, and the dequantised ones after."""
    quantise, stated = method
    shutil.copytree(twin, folder)
    plain, packed = safetensors.torch.load_file(twin / "model.safetensors"), {}
    torch.manual_seed(2)
    for name, tensor in plain.items():
        if not chooses(name, tensor):
            packed[name] = tensor
            continue
        state, values = quantise(tensor)
        plain[name] = values.float().contiguous()
        for part, value in state.items():
            if is_stacked(name, tensor):
                packed[name + part.removeprefix("weight")] = value.contiguous()
            else:
                packed[name.removesuffix("weight") + part] = value.contiguous()
    safetensors.torch.save_file(plain, twin / "model.safetensors")
    safetensors.torch.save_file(packed, folder / "model.safetensors")
    config = json.loads((twin / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"quantization_config": stated}, indent=1)
    )
