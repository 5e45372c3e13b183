"""Small quantised checkpoints, the same from the same name, packed with numpy.

make_packed_references.py has each format's own library pack the same numbers, and records a digest of what it
wrote. A checkpoint with that digest is the library's, byte for byte.
"""

import hashlib
import json
import zlib
from dataclasses import dataclass

import checkpoints
import families
import numpy as np

BASE = families.BASE | {
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
BLOCK = 128
E4M3 = np.array([(c % 8 + 8 * (c >= 8)) * 2.0 ** (max(c // 8, 1) - 10) for c in range(127)])
TYPES = {"int32": "I32", "int64": "I64", "float16": "F16", "float32": "F32", "uint8": "F8_E4M3"}


@dataclass(frozen=True)
class Way:
    writer: str  # the library that packs it
    group: int = -1  # of int4
    symmetric: bool = False
    reorders: bool = False
    v2: bool = False
    fp8: str = ""  # what shares a scale: tensor, channel or block


def compressed(**arguments):
    return Way("compressed-tensors", **arguments)


# A module is packed in the way of the first pattern that its name holds; None leaves it plain. `flags` go to the
# worker, and `gpu` puts the case among those that a GPU host repeats.
CASES = {
    "awq-128": {"gpu": True, "ways": {"layers": Way("autoawq", 128)}},
    "awq-64-symmetric": {"ways": {"layers": Way("autoawq", 64, symmetric=True)}},
    "awq-32-internlm2": {
        "ways": {"layers": Way("autoawq", 32)},
        "config": {"model_type": "internlm2", "bias": True},
    },
    "awq-row-some-plain": {"ways": {"0.mlp": None, "layers": Way("autoawq")}},
    "gptq-64-symmetric-phi3": {
        "gpu": True,
        "ways": {"layers": Way("auto-gptq", 64, symmetric=True)},
        "config": {"model_type": "phi3"},
    },
    "gptq-128-desc-act": {
        "gpu": True,
        "ways": {"layers": Way("auto-gptq", 128, reorders=True)},
        "config": {"intermediate_size": 352},
    },
    "gptq-row-wrapped-zeros-qwen2": {"ways": {"layers": Way("gptqmodel")}, "config": {"model_type": "qwen2"}},
    "gptq-v2-32-desc-act-internlm2": {
        "ways": {"layers": Way("gptqmodel", 32, reorders=True, v2=True)},
        "config": {"model_type": "internlm2", "bias": False},
    },
    "gptq-dynamic": {
        "gpu": True,
        "ways": {
            "k_proj": Way("gptqmodel", 32, reorders=True),
            "up_proj": Way("gptqmodel", 64, reorders=True),
            "layers.0.self_attn": Way("gptqmodel", 128, reorders=True),
            "down_proj": Way("gptqmodel", 32, symmetric=True),
            "v_proj": Way("gptqmodel"),
            "1.self_attn.o_proj": None,
            "layers": Way("gptqmodel", 64),
        },
    },
    "compressed-128-symmetric-head": {
        "ways": dict.fromkeys(["layers", "lm_head"], compressed(group=128, symmetric=True)),
    },
    "compressed-mixed": {
        "gpu": True,
        "ways": {
            "k_proj": compressed(group=32),
            "v_proj": compressed(),
            "down_proj": compressed(fp8="channel"),
            "layers": compressed(group=64, symmetric=True),
            "lm_head": compressed(group=128),
        },
    },
    "compressed-apart": {
        "gpu": True,
        "ways": {
            "0.self_attn.k_proj": None,
            "1.self_attn.q_proj": None,
            "0.mlp.up_proj": None,
            "v_proj": compressed(fp8="channel"),
            "1.mlp.gate_proj": compressed(fp8="block"),
            "layers": compressed(group=32),
        },
        "config": {"attention_bias": True, "mlp_bias": True, "intermediate_size": 160},
    },
    "compressed-64-g-idx": {"ways": {"layers": compressed(group=64, symmetric=True, reorders=True)}},
    "fp8-tensor": {"gpu": True, "ways": {"layers": compressed(fp8="tensor")}},
    "fp8-row-granite": {
        "gpu": True,
        "ways": {"layers": compressed(fp8="channel")},
        "config": families.GRANITE_SCALES | {"model_type": "granite", "mlp_bias": True},
    },
    "fp8-partial-blocks": {
        "gpu": True,
        "ways": {"layers": compressed(fp8="block")},
        "config": {
            "hidden_size": 192,
            "intermediate_size": 208,
            "num_attention_heads": 3,
            "num_key_value_heads": 1,
        },
    },
    "fp8-blocks-qwen3": {
        "gpu": True,
        "ways": {"layers": Way("transformers", fp8="block")},
        "config": {"model_type": "qwen3", "head_dim": 128},
    },
    "fp8-dividing-scales": {
        "ways": {
            "o_proj": Way("gptqmodel", fp8="tensor"),
            "mlp": Way("gptqmodel", fp8="block"),
            "layers": Way("gptqmodel", fp8="channel"),
        }
    },
    "on-load-int4": {
        "gpu": True,
        "flags": ["--quantize", "int4"],
        "config": {"hidden_size": 192, "intermediate_size": 224, "head_dim": 64},
    },
    "on-load-fp8": {"flags": ["--quantize", "fp8"], "config": {"tie_word_embeddings": True}},
}


@dataclass
class Matrix:
    """Weight [n, k] is (codes[n, k] - zeros[b, g]) * scales[b, g], where b is row_block[n] and g is group_of[k]."""

    way: Way
    codes: np.ndarray
    zeros: np.ndarray
    scales: np.ndarray
    row_block: np.ndarray
    group_of: np.ndarray

    def spread(self, array):
        return array[self.row_block][:, self.group_of]

    @property
    def weights(self):
        return (self.codes - self.spread(self.zeros)) * self.spread(self.scales)


def random_int4(random, way, n_rows, n_cols):
    """A few zeros lie at the ends of their range, but AutoGPTQ cannot write 0. Like modules share an order."""
    group_of = np.arange(n_cols) // (way.group if way.group > 0 else n_cols)
    if way.reorders:
        group_of = np.random.RandomState(n_cols).permutation(group_of)
    shape = (n_rows, group_of.max() + 1)
    ends = random.choice([way.writer == "auto-gptq", 15], shape)
    zeros = np.where(random.rand(*shape) < 0.05, ends, random.randint(5, 11, shape))
    zeros = np.full(shape, 8) if way.symmetric else zeros
    codes = np.clip(np.rint(random.normal(0, 3.5, (n_rows, n_cols))) + zeros[:, group_of], 0, 15).astype(int)
    scales = (random.uniform(0.2, 0.6, shape) / n_cols**0.5).astype("f2").astype("f4")
    return Matrix(way, codes, zeros, scales, np.arange(n_rows), group_of)


def random_fp8(random, way, n_rows, n_cols):
    """Two libraries derive their own scales, exactly where each block holds 448 and they are powers of two."""
    rows, cols = {"tensor": (n_rows, n_cols), "channel": (1, n_cols), "block": (BLOCK, BLOCK)}[way.fp8]
    normal = random.normal(0, 100, (n_rows, n_cols))
    codes = E4M3[np.searchsorted(E4M3, np.abs(normal)).clip(1, 126)] * np.sign(normal)
    codes[::rows, ::cols] = 448
    scales = random.uniform(0.006, 0.024, codes[::rows, ::cols].shape) / n_cols**0.5
    if way.writer != "compressed-tensors":
        scales = 2 ** np.rint(np.log2(scales))
    row_block, group_of = np.arange(n_rows) // rows, np.arange(n_cols) // cols
    return Matrix(way, codes, np.zeros(scales.shape), scales.astype("f4"), row_block, group_of)


def words(codes, order=range(8)):
    """Packs each row's codes by eights."""
    eights = np.pad(codes, ((0, 0), (0, -codes.shape[1] % 8))).reshape(len(codes), -1, 8)[..., list(order)]
    return (eights << np.arange(0, 32, 4)).sum(-1).astype("u4").view("i4")


def pack_awq(m):
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    return {
        "qweight": words(m.codes.T, order),
        "qzeros": words(m.zeros.T, order),
        "scales": m.scales.T.astype("f2"),
    }


def pack_gptq(m):
    return {
        "qweight": words(m.codes).T,
        "qzeros": words(m.zeros.T) - np.int32(0 if m.way.v2 else 0x11111111),
        "scales": m.scales.T.astype("f2"),
        "g_idx": m.group_of.astype("i4"),
    }


def pack_rows(m):
    tensors = {
        "weight_packed": words(m.codes),
        "weight_scale": m.scales,
        "weight_shape": np.array(m.codes.shape),
    }
    if not m.way.symmetric:
        tensors["weight_zero_point"] = words(m.zeros.T).T
    if m.way.reorders:
        tensors["weight_g_idx"] = m.group_of.astype("i4")
    return tensors


def pack_fp8(m):
    codes = (np.searchsorted(E4M3, np.abs(m.codes)) + 128 * (m.codes < 0)).astype("u1")
    if m.way.writer == "gptqmodel":
        scales = m.scales if m.way.fp8 == "block" else m.scales.squeeze()
        return {"weight": codes, "weight_scale_inv": np.asarray(1 / scales)}
    if m.way.fp8 == "tensor":
        return {"weight": codes, "weight_scale": m.scales[0], "input_scale": m.scales[0]}
    return {
        "weight": codes,
        "weight_scale_inv" if m.way.writer == "transformers" else "weight_scale": m.scales,
    }


def pack(matrix):
    packers = {
        "autoawq": pack_awq,
        "auto-gptq": pack_gptq,
        "gptqmodel": pack_gptq,
        "compressed-tensors": pack_rows,
    }
    return pack_fp8(matrix) if matrix.way.fp8 else packers[matrix.way.writer](matrix)


def weight_arguments(way):
    """compressed-tensors' description of a way."""
    if way.fp8:
        block = [BLOCK, BLOCK] if way.fp8 == "block" else None
        return {"num_bits": 8, "type": "float", "strategy": way.fp8, "block_structure": block}
    grouping = {"strategy": "group", "group_size": way.group} if way.group > 0 else {"strategy": "channel"}
    order = {"actorder": "group"} if way.reorders else {}
    return {"num_bits": 4, "type": "int", "symmetric": way.symmetric} | grouping | order


def gptqmodel_settings(way):
    if way.fp8:
        return {
            "bits": 8,
            "format": "float8_e4m3fn",
            "weight_scale_method": way.fp8.replace("channel", "row"),
            "weight_block_size": [BLOCK, BLOCK] if way.fp8 == "block" else None,
            "weight_scale_semantics": "inverse",
        }
    return {"bits": 4, "group_size": way.group, "sym": way.symmetric, "desc_act": way.reorders}


def quantization_config(patterns):
    """The last pattern's way is the usual one."""
    ways = [way for way in patterns.values() if way]
    way = ways[-1]
    if way.writer == "autoawq":
        return {
            "quant_method": "awq",
            "bits": 4,
            "group_size": way.group,
            "version": "gemm",
            "zero_point": not way.symmetric,
        }
    if way.writer == "transformers":
        return {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}
    if way.writer == "compressed-tensors":
        formats = {"float-quantized" if way.fp8 else "pack-quantized" for way in ways}
        return {
            "quant_method": way.writer,
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "config_groups": {f"group_{i}": {"weights": weight_arguments(way)} for i, way in enumerate(ways)},
        }
    config = {"quant_method": "fp8" if way.fp8 else "gptq"} | gptqmodel_settings(way)
    if way.writer == "gptqmodel":
        config["checkpoint_format"] = "fp8" if way.fp8 else "gptq_v2" if way.v2 else "gptq"
        config["dynamic"] = {
            f"{'+' if other else '-'}:.*{pattern}.*": gptqmodel_settings(other) if other else {}
            for pattern, other in list(patterns.items())[:-1]
        }
    return config


def make(name):
    """A case's config without its quantisation, and its parameters: an array or a Matrix each."""
    config = BASE | CASES[name].get("config", {})
    random = np.random.RandomState(zlib.crc32(name.encode()))
    arrays = {
        key: random.normal(*families.distribution_of(key, shape), shape).astype("f2")
        for key, shape in families.shapes_of(config).items()
        if key != checkpoints.HEAD or not config["tie_word_embeddings"]
    }
    parameters = families.lay_out(config, arrays)
    for key, array in parameters.items():
        way = next((way for pattern, way in CASES[name].get("ways", {}).items() if pattern in key), None)
        if way and array.ndim == 2:
            parameters[key] = (random_fp8 if way.fp8 else random_int4)(random, way, *array.shape)
    return config, parameters


def tensors_of(parameters, packer=pack):
    tensors = {}
    for key, value in parameters.items():
        packed = packer(value) if isinstance(value, Matrix) else None
        tensors |= (
            {key.removesuffix("weight") + end: packed[end] for end in packed} if packed else {key: value}
        )
    return tensors


def digest(tensors):
    summary = hashlib.sha256()
    for name, array in sorted(tensors.items()):
        summary.update(f"{name} {array.dtype} {array.shape}".encode() + array.tobytes())
    return summary.hexdigest()


def write(folder, config, tensors):
    (folder / "config.json").write_text(json.dumps(config))
    stored = {
        name: (TYPES[array.dtype.name], array.shape, array.tobytes()) for name, array in tensors.items()
    }
    checkpoints.write_safetensors(folder / "model.safetensors", stored)
    checkpoints.write_byte_tokenizer(folder)
    return folder


def packed_case(name):
    """Its config and tensors."""
    config, parameters = make(name)
    if "ways" in CASES[name]:
        config["quantization_config"] = quantization_config(CASES[name]["ways"])
    return config, tensors_of(parameters)


def has_fp8(name):
    return "fp8" in name or any(way and way.fp8 for way in CASES[name].get("ways", {}).values())
