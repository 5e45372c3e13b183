"""Writes references/packed-*.json:  python tests/models/make_packed_references.py [PATTERN]

Each format's library packs a case's numbers, and transformers runs the weights that those numbers mean. Besides
what make_references.py records, a file has the digest of the library's tensors, and the mean error that
transformers makes in bf16 when its keys and values, or the inputs of its FP8 products, are rounded too.

This needs autoawq, auto-gptq, gptqmodel and compressed-tensors where Python finds them; none needs its kernels.
Only older versions of compressed-tensors, such as 0.12, write weight_g_idx, and only newer ones partial blocks.
"""

import contextlib
import importlib
import importlib.util
import json
import re
import sys
import tempfile
import types
from pathlib import Path

import checkpoints
import families
import make_references
import numpy as np
import packings
import torch
import transformers
from peer import Peer
from transformers.integrations.sdpa_attention import sdpa_attention_forward


def library_module(name, *skipped):
    """Imports a module without running the `skipped` packages above it, which load every model they support."""
    for package in skipped:
        if package not in sys.modules:
            sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
            sys.modules[package].DEBUG_ON = False  # gptqmodel's modules ask their root for this
    return importlib.import_module(name)


def floats(array):
    return torch.tensor(array, dtype=torch.float32)


def linear_of(m):
    linear = torch.nn.Linear(*m.codes.shape[::-1], bias=False)
    linear.weight.data = floats(m.weights)
    return linear


def buffers(layer, *names):
    return {name: getattr(layer, name) for name in ("qweight", "qzeros", "scales", *names)}


def with_autoawq(m):
    gemm = library_module("awq.modules.linear.gemm", "awq", "awq.modules.linear")
    group = m.way.group if m.way.group > 0 else m.codes.shape[1]
    layer = gemm.WQLinear_GEMM.from_linear(
        linear_of(m), 4, group, scales=floats(m.scales.T), zeros=floats(m.zeros.T)
    )
    unpacked = gemm.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, group)
    assert torch.equal(unpacked.T, floats(m.weights))
    return buffers(layer)


def with_auto_gptq(m):
    qlinear = library_module("auto_gptq.nn_modules.qlinear.qlinear_cuda", "auto_gptq", "auto_gptq.nn_modules")
    layer = qlinear.QuantLinear(4, m.way.group, *m.codes.shape[::-1], bias=False)
    layer.pack(linear_of(m), floats(m.scales), floats(m.zeros), torch.tensor(m.group_of).int())
    return buffers(layer, "g_idx") | {"scales": layer.scales.half()}


def with_gptqmodel_fp8(m):
    fp8 = library_module("gptqmodel.nn_modules.qlinear.fp8", "gptqmodel", "gptqmodel.models")
    settings = packings.gptqmodel_settings(m.way)
    arguments = {key: settings[key] for key in ("format", "weight_scale_method", "weight_block_size")}
    packed = fp8.quantize_fp8_weight(floats(m.weights), **arguments)
    return dict(zip(("weight", "weight_scale_inv"), packed, strict=True))


def with_gptqmodel(m):
    if m.way.fp8:
        return with_gptqmodel_fp8(m)
    qlinear = library_module("gptqmodel.nn_modules.qlinear.torch", "gptqmodel", "gptqmodel.models")
    n_rows, n_cols = m.codes.shape
    layer = qlinear.TorchLinear(
        bits=4,
        group_size=m.way.group,
        sym=False,
        desc_act=m.way.reorders,
        in_features=n_cols,
        out_features=n_rows,
    )
    layer.pack_original(linear_of(m), floats(m.scales), floats(m.zeros), torch.tensor(m.group_of).int())
    if not m.way.v2:
        convert = library_module("gptqmodel.utils.model").convert_gptq_v2_to_v1_format_module
        convert(layer, types.SimpleNamespace(bits=4, pack_dtype=torch.int32))
    return buffers(layer, "g_idx")


def with_compressed_tensors(m):
    from compressed_tensors import compressors, quantization

    arguments = quantization.QuantizationArgs(**packings.weight_arguments(m.way))
    state = {"weight": floats(m.weights), "weight_scale": floats(m.scales)}
    if m.way.reorders:
        order = torch.tensor(m.group_of).int()
        packed = compressors.PackedQuantizationCompressor().compress_weight(
            *state.values(), arguments, g_idx=order
        )
        return packed | {"weight_scale": state["weight_scale"], "weight_g_idx": order}
    if m.way.fp8 == "tensor":
        state |= dict.fromkeys(["weight_scale", "input_scale"], floats(m.scales[0]))
    if not arguments.symmetric:
        state["weight_zero_point"] = torch.tensor(m.zeros - 8).to(torch.int8)
    scheme = quantization.QuantizationScheme(targets=["Linear"], weights=arguments)
    compressor = (
        compressors.FloatQuantizationCompressor if m.way.fp8 else compressors.PackedQuantizationCompressor
    )
    return compressor.compress(state, scheme)


def with_transformers(m):
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    quantizer = types.SimpleNamespace(quantization_config=transformers.FineGrainedFP8Config())
    packed = Fp8Quantize(quantizer).convert({"m.weight": floats(m.weights)})
    return {name.removeprefix("m."): tensor for name, tensor in packed.items()}


PACKERS = {
    "autoawq": with_autoawq,
    "auto-gptq": with_auto_gptq,
    "gptqmodel": with_gptqmodel,
    "compressed-tensors": with_compressed_tensors,
    "transformers": with_transformers,
}


def pack(matrix):
    return {
        name: (tensor.view(torch.uint8) if tensor.dtype == torch.float8_e4m3fn else tensor).numpy()
        for name, tensor in PACKERS[matrix.way.writer](matrix).items()
    }


def round_to_fp8(x, group=None):
    """Each row, or each `group` of its columns, has a scale."""
    parts = x.float().split(group or x.shape[-1], -1)
    scales = [part.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 448 for part in parts]
    rounded = [
        (p / scale).to(torch.float8_e4m3fn).float() * scale for p, scale in zip(parts, scales, strict=True)
    ]
    return torch.cat(rounded, -1).to(x.dtype)


def round_to_int4(x):
    """A scale gives its last four bits to its zero."""
    groups = x.view(-1, next(size for size in (128, 64, 32) if x.shape[1] % size == 0))
    least, most = groups.amin(1, keepdim=True).clamp(max=0), groups.amax(1, keepdim=True).clamp(min=0)
    scale = (((most - least) / 15).view(torch.int32) & ~15).view(torch.float32)
    zero = (-least / scale).round()
    return ((((groups / scale).round() + zero).clamp(0, 15) - zero) * scale).view(x.shape)


def round_to_int8(x):
    least, most = x.float().aminmax(dim=-1, keepdim=True)
    scale, offset = ((most - least) / 255).half().float(), least.half().float()
    return (((x - offset) / scale).round().clamp(0, 255) * scale + offset).to(x.dtype)


def attend_to_int8(module, query, key, value, *others, **options):
    return sdpa_attention_forward(module, query, round_to_int8(key), round_to_int8(value), *others, **options)


def unpacked(name, key, value):
    if isinstance(value, packings.Matrix):
        return value.weights.astype("f4")
    if "flags" in packings.CASES[name] and "layers" in key and value.ndim == 2:
        return (round_to_fp8 if packings.has_fp8(name) else round_to_int4)(floats(value)).numpy()
    return value


def as_llama(config, arrays):
    """Undoes families.lay_out() for InternLM2, which transformers lacks."""
    shapes = families.shapes_of(config)
    ends = np.cumsum([np.prod(shape) for shape in shapes.values()])
    places = {
        key: np.arange(end - np.prod(shapes[key]), end).reshape(shapes[key])
        for key, end in zip(shapes, ends, strict=True)
    }
    flat = np.zeros(ends[-1], "f4")
    for key, place in families.lay_out(config, places).items():
        flat[place] = arrays[key]
    return families.as_llama(config), {key: flat[place] for key, place in places.items()}


@contextlib.contextmanager
def rounded_inputs(model, name, parameters):
    with contextlib.ExitStack() as hooks:
        for key, module in model.named_modules():
            way = getattr(parameters.get(f"{key}.weight"), "way", None)
            is_on_load = name == "on-load-fp8" and "layers" in key and isinstance(module, torch.nn.Linear)
            if is_on_load or (way and way.fp8):
                group = packings.BLOCK if way and way.fp8 == "block" else None
                hooks.enter_context(
                    module.register_forward_pre_hook(lambda _, x, group=group: round_to_fp8(x[0], group))
                )
        yield


def mean_error(peer, paths):
    peer.logprobs.cache_clear()
    rows = [
        peer.logprobs_of("bf16", p["prompt"], [row[0] for row in p["tokens"]], p["tokens"]) for p in paths
    ]
    return round(np.abs(np.array(rows) - [path["logprobs"] for path in paths]).mean(), 6)


def write(name, folder):
    config, parameters = packings.make(name)
    facts = {"digest": packings.digest(packings.tensors_of(parameters, pack))}
    arrays = {key: unpacked(name, key, value) for key, value in parameters.items()}
    packings.write(
        folder, *(as_llama(config, arrays) if config["model_type"] == "internlm2" else (config, arrays))
    )
    make_references.write(
        f"packed-{name}", folder, checkpoints.random_prompts(config["vocab_size"], [1, 34, 100, 190]), 10
    )

    path = Path(__file__).parent / "references" / f"packed-{name}.json"
    peer, paths = Peer(folder, "cpu"), json.loads(path.read_text())["paths"]
    if packings.has_fp8(name):
        with rounded_inputs(peer.models["bf16"], name, parameters):
            facts["error_with_fp8_inputs"] = mean_error(peer, paths)
    peer.models["bf16"].set_attn_implementation("rounded_kv")
    facts["error_with_int8_kv"] = mean_error(peer, paths)
    path.write_text(f"{json.dumps(facts)[:-1]}, {path.read_text()[1:]}")


def main(pattern=""):
    transformers.AttentionInterface.register("rounded_kv", attend_to_int8)
    for name in packings.CASES:
        if re.search(pattern, name):
            with tempfile.TemporaryDirectory() as scratch:
                write(name, Path(scratch))


if __name__ == "__main__":
    main(*sys.argv[1:])
