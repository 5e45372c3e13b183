"""Quantised weights and int8 KV, through the ring, against what make_packed_references.py recorded."""

import json
import re

import agreement
import harness
import numpy as np
import packings
import pytest
from test_agreement import check, follow, load_reference

FP8_CASES = [name for name in packings.CASES if packings.has_fp8(name)]
Q, K, V = (f"model.layers.1.self_attn.{x}_proj" for x in "qkv")


def on_gpu(name, *others):
    return pytest.param(name, *others, marks=[pytest.mark.gpu] * packings.CASES[name].get("gpu", False))


def start_case(start_worker, folder, name, *flags):
    config, tensors = packings.packed_case(name)
    assert packings.digest(tensors) == load_reference(f"packed-{name}")["digest"], (
        "not what its library packs"
    )
    return start_worker(
        packings.write(folder, config, tensors), *packings.CASES[name].get("flags", []), *flags
    )


def check_mean_error(worker, name, peer_error, is_noisy=False):
    reference = load_reference(f"packed-{name}")
    for setting, run in agreement.SETTINGS.items():
        errors, _ = follow(worker, run, reference["paths"], is_noisy)
        verdict = agreement.judge(f"{name} {setting}", "bf16", errors, reference[peer_error])
        print(verdict)
        assert verdict.holds, verdict


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, "f32") for name in packings.CASES),
        *(on_gpu(name, "bf16") for name in packings.CASES),
        *(
            on_gpu(name, "f16")
            for name in ("awq-128", "gptq-128-desc-act", "compressed-mixed", "fp8-partial-blocks")
        ),
    ],
)
def test_a_packed_checkpoint_agrees(start_worker, tmp_path, name, dtype):
    """No back end rounds the activations of a step of 16 rows."""
    step_tokens = 16 if packings.has_fp8(name) else 256
    check(
        start_case(start_worker, tmp_path, name, "--dtype", dtype, "--step-tokens", step_tokens),
        f"packed-{name}",
        dtype,
    )


@pytest.mark.parametrize("name", [on_gpu(name) for name in FP8_CASES if "gpu" in packings.CASES[name]])
def test_large_fp8_steps_err_no_more_than_rounding_their_inputs_does(start_worker, tmp_path, name):
    """That rounding moves single log-probabilities by over 1, in transformers too."""
    worker = start_case(start_worker, tmp_path, name, "--dtype", "bf16")
    check_mean_error(worker, name, "error_with_fp8_inputs", is_noisy=True)


@pytest.mark.parametrize("name", [on_gpu("awq-128"), on_gpu("fp8-blocks-qwen3")])
def test_int8_kv_errs_no_more_than_rounding_keys_and_values_does(start_worker, tmp_path, name):
    worker = start_case(
        start_worker, tmp_path, name, "--dtype", "bf16", "--kv-dtype", "int8", "--step-tokens", 15
    )
    assert worker.status()["dtype"] == f"bf16, {'fp8' if name in FP8_CASES else 'int4'} weights, int8 KV"
    check_mean_error(worker, name, "error_with_int8_kv")


@pytest.mark.gpu
def test_beams_that_share_int8_pages_score_as_they_do_alone(start_worker, tmp_path):
    """Forks copy pages, with their scales. The bound is what rounding keys and values costs transformers."""
    worker = start_case(start_worker, tmp_path, "awq-128", "--dtype", "f16", "--kv-dtype", "int8")
    prompt = list(range(21))
    beams = worker.request(tokens=prompt, beams=4, n=4, max_tokens=30, ignore_eos=True, logprobs=0)["choices"]
    assert len(beams) == 4
    for beam in beams:
        alone = worker.request(tokens=prompt + beam["tokens"], max_tokens=0, prompt_logprobs=True)
        errors = np.subtract(beam["logprobs"], alone["prompt_logprobs"][-30:])
        assert np.abs(errors).mean() <= load_reference("packed-awq-128")["error_with_int8_kv"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("window", "speculate"), [({"window": 37, "sinks": 4}, 0), ({"window": 48}, 6), ({}, 6)]
)
def test_windows_and_drafts_read_int8_pages(start_worker, tmp_path, window, speculate):
    """The bias makes the output repeat the prompt's end, so drafts are taken."""
    worker = start_case(start_worker, tmp_path, "awq-128", "--dtype", "f16", "--kv-dtype", "int8")
    judge = start_worker(tmp_path, "--device", "cpu", "--dtype", "f32")
    prompt, options = [*range(90), *[7] * 8], {"max_tokens": 40, "logit_bias": {7: 100}, "logprobs": 0}
    choice = worker.generate(tokens=prompt, speculate=speculate, **options, **window)
    assert (worker.status()["steps"] < 40) == bool(speculate)
    wanted = judge.request(tokens=prompt + choice["tokens"], max_tokens=0, prompt_logprobs=True, **window)
    errors = np.subtract(choice["logprobs"], wanted["prompt_logprobs"][-40:])
    assert np.abs(errors).mean() <= load_reference("packed-awq-128")["error_with_int8_kv"]


@pytest.mark.gpu
def test_int8_pages_are_reused_and_restored_from_disk(start_worker, tmp_path):
    flags = ["--dtype", "f16", "--kv-dtype", "int8", "--state-dir", tmp_path / "state"]
    history, turn = list(range(70)), {"max_tokens": 1, "temperature": 0, "logprobs": 20}
    first = start_case(start_worker, tmp_path, "awq-128", *flags)
    fresh = first.request(tokens=[*history, 7], **turn)
    reused = first.request(tokens=[*history, 7], **turn)
    first.generate(session="kept", start=True, tokens=history, max_tokens=0)
    first.stop()
    restored = start_worker(tmp_path, *flags).request(session="kept", tokens=[7], **turn)

    wanted = dict(fresh["choices"][0]["top_logprobs"][0])
    for result in (reused, restored):
        assert result["cached_tokens"] >= 64
        errors = [logprob - wanted[token] for token, logprob in result["choices"][0]["top_logprobs"][0][:5]]
        assert np.abs(errors).mean() <= load_reference("packed-awq-128")["error_with_int8_kv"]


@pytest.mark.parametrize("name", ["compressed-mixed", "gptq-128-desc-act"])
def test_the_portable_kernels_agree(start_worker, tmp_path, name):
    check(
        start_case(start_worker, tmp_path, name, "--dtype", "f32", "--portable", "--step-tokens", 64),
        f"packed-{name}",
        "f32",
    )


def test_checkpoints_as_older_versions_wrote_them_agree(start_worker, tmp_path):
    """AutoGPTQ stored biases of zeros, and at first no g_idx."""
    name = "gptq-64-symmetric-phi3"
    config, tensors = packings.packed_case(name)
    for key in [key for key in tensors if key.endswith("g_idx")]:
        del tensors[key]
        tensors[key.replace("g_idx", "bias")] = np.zeros_like(tensors[key.replace("g_idx", "scales")][0])
    check(
        start_worker(packings.write(tmp_path, config, tensors), "--dtype", "f32"),
        f"packed-{name}",
        "f32",
        ["alone"],
    )


def test_compressed_tensors_is_found_under_its_older_key(start_worker, tmp_path):
    config, tensors = packings.packed_case("compressed-mixed")
    config["compression_config"] = config.pop("quantization_config")
    worker = start_worker(packings.write(tmp_path, config, tensors), "--dtype", "f32")
    check(worker, "packed-compressed-mixed", "f32", ["alone"])


def test_an_unused_g_idx_is_ignored_beside_a_way_that_needs_one(start_worker, tmp_path):
    name = "compressed-128-symmetric-head"
    config, tensors = packings.packed_case(name)
    reordered = packings.weight_arguments(packings.compressed(group=128, symmetric=True, reorders=True))
    config["quantization_config"]["config_groups"]["last"] = {"weights": reordered}
    tensors[f"{K}.weight_g_idx"] = np.full(256, -1, "i4")
    check(
        start_worker(packings.write(tmp_path, config, tensors), "--dtype", "f32"),
        f"packed-{name}",
        "f32",
        ["alone"],
    )


def test_a_packed_head_beside_its_embedding_is_not_tied(start_worker, tmp_path):
    name = "compressed-128-symmetric-head"
    config, tensors = packings.packed_case(name)
    folder = packings.write(tmp_path, config | {"tie_word_embeddings": True}, tensors)
    check(start_worker(folder, "--dtype", "f32"), f"packed-{name}", "f32", ["alone"])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("fp8-tensor", f"{V}.weight", 0x7F),
        ("fp8-blocks-qwen3", f"{V}.weight", 0xFF),
        ("fp8-dividing-scales", "model.layers.0.mlp.down_proj.weight_scale_inv", 0),
        ("awq-128", f"{V}.scales", np.inf),
        ("on-load-int4", f"{V}.weight", np.nan),
        ("on-load-fp8", f"{V}.weight", -np.inf),
    ],
)
def test_a_weight_that_is_not_finite_is_never_hidden(start_worker, tmp_path, name, key, value):
    config, tensors = packings.packed_case(name)
    tensors[key][1, 2] = value
    worker = start_worker(
        packings.write(tmp_path, config, tensors),
        *packings.CASES[name].get("flags", []),
        *("--dtype", "bf16", "--kv-dtype", "int8"),
    )
    for n_tokens in (3, 12, 300):  # each takes other kernels on a GPU
        assert worker.request(tokens=[n_tokens % 7] * n_tokens, max_tokens=1)["error"]["code"] == "numeric"


@pytest.mark.gpu
@pytest.mark.parametrize("value", [-1e5, 1e8])
def test_an_int8_offset_or_scale_past_f16_is_never_hidden(start_worker, tmp_path, value):
    config, tensors = packings.packed_case("compressed-apart")
    tensors[f"{V}.bias"] = np.eye(1, 128, dtype="f4")[0] * value
    worker = start_worker(packings.write(tmp_path, config, tensors), "--dtype", "bf16", "--kv-dtype", "int8")
    assert worker.request(tokens=[1, 2, 3], max_tokens=1)["error"]["code"] == "numeric"


def refusal(folder, *flags):
    done = harness.run(
        "ringside-worker",
        "--model",
        folder,
        "--device",
        "cpu",
        "--socket",
        "s",
        *flags,
        cwd=folder,
        timeout=20,
    )
    assert done.returncode == 1, done.stderr
    return done.stderr


WEIGHTS = "config_groups.group_0.weights"
BAD_SETTINGS = [
    ("awq-128", "quant_method", "bitsandbytes"),
    ("awq-128", "bits", 8),
    ("awq-128", "version", "gemv"),
    ("awq-128", "rotation", "hadamard"),
    ("awq-128", "backend", "llm-awq"),
    ("awq-128", "group_size", 16),
    ("gptq-128-desc-act", "bits", 3),
    ("gptq-128-desc-act", "checkpoint_format", "marlin"),
    ("gptq-128-desc-act", "group_size", "128"),
    ("gptq-128-desc-act", "activation", {"mode": "w4a_nvfp4"}),
    ("gptq-dynamic", "dynamic", ["lm_head"]),
    ("fp8-dividing-scales", "weight_scale_semantics", "log"),
    ("fp8-blocks-qwen3", "fmt", "e5m2"),
    ("fp8-blocks-qwen3", "weight_block_size", [64, 128]),
    ("fp8-tensor", "format", "nvfp4-pack-quantized"),
    ("fp8-tensor", "kv_cache_scheme", {"num_bits": 8}),
    ("fp8-tensor", "transform_config", {"config_groups": {}}),
    ("fp8-tensor", f"{WEIGHTS}.strategy", "group"),
    ("fp8-tensor", f"{WEIGHTS}.symmetric", False),
    ("compressed-64-g-idx", f"{WEIGHTS}.num_bits", 8),
    ("compressed-64-g-idx", "config_groups.group_0.input_activations", {"num_bits": 8}),
]


@pytest.mark.parametrize(("name", "field", "value"), BAD_SETTINGS)
def test_an_unknown_scheme_is_refused_by_name(tmp_path, name, field, value):
    place = scheme = packings.quantization_config(packings.CASES[name]["ways"])
    *parents, last = field.split(".")
    for parent in parents:
        place = place[parent]
    place[last] = value
    assert f"quantization_config.{field} " in refusal(
        harness.write_config(tmp_path, quantization_config=scheme), "--random-weights"
    )


@pytest.mark.parametrize(
    ("name", "exception", "words"),
    [
        ("gptq-dynamic", {"bits": 8}, "dynamic.lm_head.bits is 8"),
        ("awq-128", {"group_size": 16}, "dynamic.lm_head.group_size is 16"),
        ("gptq-dynamic", {"checkpoint_format": "gptq_v2"}, "dynamic.lm_head changes"),
        ("fp8-blocks-qwen3", {"weight_scale_semantics": "inverse"}, "dynamic.lm_head changes"),
    ],
)
def test_an_unknown_exception_is_refused_by_name(tmp_path, name, exception, words):
    scheme = packings.quantization_config(packings.CASES[name]["ways"]) | {"dynamic": {"lm_head": exception}}
    assert words in refusal(harness.write_config(tmp_path, quantization_config=scheme), "--random-weights")


def change(key, how):
    return lambda _, tensors: tensors.update({key: how(tensors.get(key))})


def remove(key):
    return lambda _, tensors: tensors.pop(key)


def pack_embedding(_, tensors):
    del tensors["model.embed_tokens.weight"]
    tensors |= {
        key.replace("lm_head", "model.embed_tokens"): tensors[key] for key in tensors if "lm_head" in key
    }


BAD_TENSORS = [
    (
        "awq-128",
        change(f"{Q}.scales", lambda x: x[:1]),
        f"{Q}.scales has shape [1, 256], but config.json implies [2, 256]",
    ),
    ("awq-128", change(f"{Q}.qweight", lambda x: x.T), f"{Q}.qweight has shape [32, 256]"),
    ("awq-128", change(f"{Q}.qzeros", lambda x: x.astype("i8")), f"{Q}.qzeros is I64, and only I32"),
    ("awq-128", remove(f"{Q}.qzeros"), f"lacks the tensor {Q}.qzeros"),
    ("awq-128", lambda config, _: config.pop("quantization_config"), "qweight, which no quantization_config"),
    ("gptq-128-desc-act", change(f"{K}.g_idx", lambda x: x * 2), "in group 2, and there are 2 groups"),
    ("gptq-128-desc-act", change(f"{K}.g_idx", lambda x: x * 0), "puts more than 128 inputs in group 0"),
    (
        "gptq-128-desc-act",
        change(f"{K}.bias", lambda _: np.ones(128, "f2")),
        f"{K}.bias, which config.json has no",
    ),
    ("gptq-128-desc-act", remove(f"{K}.g_idx"), f"lacks the tensor {K}.g_idx"),
    ("compressed-64-g-idx", remove(f"{K}.weight_g_idx"), f"lacks the tensor {K}.weight_g_idx"),
    ("compressed-64-g-idx", change(f"{K}.weight_g_idx", lambda x: x * 0 - 1), "puts input 0 in group -1"),
    ("compressed-128-symmetric-head", pack_embedding, "model.embed_tokens.weight_packed is quantised"),
    ("compressed-mixed", remove(f"{K}.weight_zero_point"), f"{K}.weight_zero_point"),
    (
        "fp8-partial-blocks",
        change(f"{Q}.weight_scale", lambda x: x[:, :1]),
        "has shape [2, 1], but config.json implies [2, 2]",
    ),
    ("fp8-tensor", remove(f"{V}.weight_scale"), f"lacks the tensor {V}.weight_scale"),
    (
        "fp8-tensor",
        change(f"{V}.weight", lambda x: x.astype("f2")),
        f"{V}.input_scale, which config.json has no",
    ),
]


@pytest.mark.parametrize(("name", "spoil", "words"), BAD_TENSORS)
def test_inconsistent_tensors_are_refused_by_name(tmp_path, name, spoil, words):
    config, tensors = packings.packed_case(name)
    spoil(config, tensors)
    assert words in refusal(packings.write(tmp_path, config, tensors))


@pytest.mark.parametrize(
    ("module", "config", "n_ranks", "words"),
    [
        ("gate_proj", {"intermediate_size": 100}, 1, "gate_proj has 100 outputs"),
        ("q_proj", {"head_dim": 20}, 2, "2 ranks leave each 20 outputs"),
    ],
)
def test_modules_that_run_apart_need_multiples_of_8(tmp_path, monkeypatch, module, config, n_ranks, words):
    case = {"ways": {module: packings.compressed(fp8="channel")}, "config": config}
    monkeypatch.setitem(packings.CASES, "odd", case)
    assert words in refusal(packings.write(tmp_path, *packings.packed_case("odd")), "--ranks", n_ranks)


def test_quantize_refuses_what_it_cannot_do(tmp_path):
    assert "is for plain weights" in refusal(
        packings.write(tmp_path, *packings.packed_case("awq-128")), "--quantize", "fp8"
    )
    harness.write_config(tmp_path, intermediate_size=77)
    assert "has 77 inputs" in refusal(tmp_path, "--random-weights", "--quantize", "int4")


@pytest.mark.parametrize("name", ["awq-128", "compressed-64-g-idx", "fp8-partial-blocks"])
def test_random_weights_follow_the_config(start_worker, tmp_path, name):
    (tmp_path / "config.json").write_text(json.dumps(packings.packed_case(name)[0]))
    worker = start_worker(tmp_path, "--random-weights", "--dtype", "f32")
    assert worker.status()["dtype"] == f"f32, {'fp8' if name in FP8_CASES else 'int4'} weights"
    assert len(worker.generate(tokens=[1, 2, 3], max_tokens=4, ignore_eos=True)["tokens"]) == 4


LLAMA_8B = {
    "dtype": "bfloat16",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}


@pytest.mark.gpu
def test_an_int4_8b_model_and_8192_tokens_fit_in_8_gib(tmp_path, device):
    """A refusal states the whole plan, and spares the test from filling it."""
    flags = [
        "--random-weights",
        "--quantize",
        "int4",
        "--context",
        8192,
        "--memory",
        "1M",
        "--device",
        device,
    ]
    message = refusal(harness.write_config(tmp_path, **LLAMA_8B), *flags)
    print(message)
    assert float(re.search(r"for 8192 tokens need ([\d.]+) GiB", message)[1]) <= 8


@pytest.mark.gpu
def test_an_int4_8b_model_fills_8192_tokens_within_8_gib(start_worker, tmp_path, device):
    if device != "cuda":
        pytest.skip("8,192 tokens of an 8B model take too long on a CPU; run it with --device cuda")
    flags = ["--random-weights", "--quantize", "int4", "--context", 8192, "--memory", "8G"]
    worker = start_worker(harness.write_config(tmp_path, **LLAMA_8B), *flags)
    assert len(worker.generate(tokens=list(range(8160)))["tokens"]) == 32


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [64, 128])
def test_int8_kv_holds_more_tokens_in_the_same_memory(start_worker, tmp_path, head_dim):
    harness.write_config(tmp_path, dtype="bfloat16", head_dim=head_dim)
    workers = [
        start_worker(tmp_path, "--random-weights", "--memory", "1G", "--kv-dtype", kv)
        for kv in ("auto", "int8")
    ]
    plain, int8 = (int(re.search(r"KV for (\d+) tokens", worker.log)[1]) for worker in workers)
    print(int8 / plain)
    assert int8 >= 1.85 * plain
