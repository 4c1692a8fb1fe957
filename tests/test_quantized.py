"""NVFP4 checkpoints, to and from ModelOpt and compressed-tensors."""

import copy
import json

import compressed_tensors.quantization as ctq
import modelopt.torch.quantization as mtq
import pytest
import torch
from compressed_tensors.compressors import ModelCompressor, NVFP4PackedCompressor
from compressed_tensors.entrypoints.convert import ModelOptConverter, convert_checkpoint
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from test_against_transformers import FAMILIES, TINY, compute_logprobs
from transformers import AutoConfig, AutoModelForCausalLM

TOKENS = list(range(3, 256, 2))
SCHEME = ctq.preset_name_to_scheme("NVFP4A16", ["Linear"])


def create_tiny_model(family, directory):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **{**TINY, **FAMILIES[family], "vocab_size": 256, "num_hidden_layers": 3})
    AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(directory)
    return AutoModelForCausalLM.from_pretrained(directory)


def decode_by_modelopt(parts):
    rows, width = parts["weight"].shape
    codes = NVFP4QTensor(torch.Size([rows, 2 * width]), torch.float32, parts["weight"])
    return codes.dequantize(scale=parts["weight_scale"], double_scale=parts["weight_scale_2"], block_sizes={-1: 16})


def decode_by_compressed_tensors(parts):
    return NVFP4PackedCompressor.decompress(parts, SCHEME)["weight"].float()


def dequantize_checkpoint(directory, decode):
    """Returns the checkpoint's weights as the library dequantizes them."""
    modules, tensors = {}, load_file(directory / "model.safetensors")
    for name, tensor in tensors.items():
        module, part = name.rsplit(".", 1)
        modules.setdefault(module, {})[part] = tensor
    assert any("weight_scale" in parts for parts in modules.values())
    weights = {
        f"{module}.weight": decode(parts) if "weight_scale" in parts else parts["weight"].float()
        for module, parts in modules.items()
        if "weight_scale" in parts or "weight" in parts
    }
    return weights | {name: tensor.float() for name, tensor in tensors.items() if name.endswith("bias")}


def stack_granites_experts(weights):
    for first in [name for name in weights if name.endswith("block_sparse_moe.experts.0.down_proj.weight")]:
        block = first.removesuffix(".experts.0.down_proj.weight")
        for name, projections in [("input_linear", ["gate", "up"]), ("output_linear", ["down"])]:
            experts = [[weights.pop(f"{block}.experts.{e}.{p}_proj.weight") for p in projections] for e in range(4)]
            weights[f"{block}.{name}.weight"] = torch.stack([torch.cat(expert) for expert in experts])
    return weights


def assert_logprobs_match_library(halfbyte, source, directory, decode):
    """halfbyte on `directory` is about as near as bf16 allows to transformers in float32 on the library's decoding of it."""
    dequantized = directory.with_name(directory.name + "-decoded")
    AutoConfig.from_pretrained(source).save_pretrained(dequantized)
    save_file(stack_granites_experts(dequantize_checkpoint(directory, decode)), dequantized / "model.safetensors")

    def score_reference(model, dtype):
        return compute_logprobs(AutoModelForCausalLM.from_pretrained(model, dtype=dtype), TOKENS)

    exact = score_reference(dequantized, torch.float32)
    actual = torch.tensor(halfbyte("score", "--model", directory, rows=[{"input_ids": TOKENS}])[0]["logprobs"])
    others = score_reference(dequantized, torch.bfloat16), score_reference(source, torch.float32)
    error, bf16_error, quantization_error = ((scores - exact).abs().mean() for scores in (actual, *others))
    print(f"{directory.name}: off by {error:.4f}; bf16 costs {bf16_error:.4f}, quantizing {quantization_error:.4f}")
    assert error < min(1.5 * bf16_error, quantization_error / 3)


@pytest.mark.parametrize("family", ["granitemoe", "qwen3_moe", "glm_moe_dsa"])
def test_both_libraries_read_what_halfbyte_writes(halfbyte, tmp_path, family):
    source, quantized, converted = tmp_path / "source", tmp_path / "quantized", tmp_path / "converted"
    create_tiny_model(family, source)
    halfbyte("quantize", source, quantized, "--keep-last", 1)
    assert_logprobs_match_library(halfbyte, source, quantized, decode_by_modelopt)

    # The converter goes by the config's exclusions, and checks every tensor against them.
    convert_checkpoint(quantized, converted, ModelOptConverter.from_pretrained(quantized), max_workers=1, device="cpu")
    assert json.loads((converted / "config.json").read_text())["quantization_config"]["format"].startswith("nvfp4")
    assert_logprobs_match_library(halfbyte, source, converted, decode_by_compressed_tensors)


@pytest.mark.parametrize("recipe", ["NVFP4_DEFAULT_CFG", "W4A16_NVFP4_CFG"])
@pytest.mark.parametrize("family", ["granitemoe", "qwen3_moe", "glm_moe_dsa", "llama"])
def test_halfbyte_reads_what_modelopt_writes(halfbyte, tmp_path, family, recipe):
    model, settings = create_tiny_model(family, tmp_path / "source"), copy.deepcopy(getattr(mtq, recipe))
    settings["quant_cfg"].append({"quantizer_name": "*layers.2.*", "enable": False})
    mtq.quantize(model, settings, lambda model: model(torch.tensor([TOKENS])))
    export_hf_checkpoint(model, export_dir=tmp_path / "modelopt")
    assert_logprobs_match_library(halfbyte, tmp_path / "source", tmp_path / "modelopt", decode_by_modelopt)


@pytest.mark.parametrize("scheme", ["NVFP4", "NVFP4A16"])
def test_halfbyte_reads_what_compressed_tensors_writes(halfbyte, tmp_path, scheme):
    """Each matrix gets its own global scale, so gate and up differ, and so do queries, keys and values."""
    model = create_tiny_model("qwen3", tmp_path / "source")
    settings = ctq.QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head", "re:.*layers.1.mlp.*"])
    ctq.apply_quantization_config(model, settings)
    for module in filter(lambda module: hasattr(module, "weight_scale"), model.modules()):
        blocks = module.weight.data.unflatten(1, (-1, 16))
        global_scale = generate_gparam(blocks.min(), blocks.max())
        module.weight_global_scale.data = global_scale
        module.weight_scale.data, _ = calculate_qparams(blocks.amin(2), blocks.amax(2), SCHEME.weights, global_scale)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path / "compressed")
    compressor.update_config(tmp_path / "compressed")
    assert_logprobs_match_library(halfbyte, tmp_path / "source", tmp_path / "compressed", decode_by_compressed_tensors)

    # A merge keeps the layout.
    adapter = create_peft_adapter(tmp_path / "source", tmp_path / "adapter")
    for form in ["merged-bf16", "merged-nvfp4"]:
        halfbyte("export", adapter, tmp_path / form, "--format", form, "--model", tmp_path / "compressed")
    assert_logprobs_match_library(
        halfbyte, tmp_path / "merged-bf16", tmp_path / "merged-nvfp4", decode_by_compressed_tensors
    )


def create_peft_adapter(source, directory):
    """Writes random LoRA weights for attention, dense MLPs and experts."""
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    names = [name for name, _ in model.named_parameters() if "kv_b_proj" not in name and "indexer" not in name]
    targets = {
        "target_modules": [name.removesuffix(".weight") for name in names if name.endswith("_proj.weight")],
        "target_parameters": [name for name in names if name.endswith("_proj")] or None,
    }
    config = LoraConfig(r=5, lora_alpha=7, rank_pattern={"k_proj": 3}, init_lora_weights=False, **targets)
    get_peft_model(model, config).save_pretrained(directory)
    return directory


def load_strictly(directory):
    model, loading_info = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32, output_loading_info=True)
    assert not any(loading_info.values())
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_a_merge_in_bf16_has_pefts_weights(halfbyte, tmp_path, family):
    source, merged = tmp_path / "source", tmp_path / "merged"
    create_tiny_model(family, source)
    adapter = create_peft_adapter(source, tmp_path / "adapter")
    halfbyte("export", adapter, merged, "--format", "merged-bf16", "--model", source)
    expected = PeftModel.from_pretrained(load_strictly(source), adapter).merge_and_unload().state_dict()
    for name, actual in load_strictly(merged).state_dict().items():
        assert (actual - expected[name]).norm() <= 2**-8 * actual.norm(), name


@pytest.mark.parametrize("base", ["source", "halfbyte", "modelopt"])
@pytest.mark.parametrize("family", ["granitemoe", "qwen3_moe"])
def test_other_libraries_read_merges_onto_nvfp4(halfbyte, tmp_path, family, base):
    source, base, in_bf16, in_nvfp4 = (tmp_path / name for name in ["source", base, "bf16", "nvfp4"])
    model = create_tiny_model(family, source)
    adapter = create_peft_adapter(source, tmp_path / "adapter")
    halfbyte("quantize", source, tmp_path / "halfbyte", "--keep-last", 1)
    mtq.quantize(model, mtq.NVFP4_DEFAULT_CFG, lambda model: model(torch.tensor([TOKENS])))
    export_hf_checkpoint(model, export_dir=tmp_path / "modelopt")
    options = ["--model", base, "--experts", "nvfp4"]
    halfbyte("export", adapter, in_bf16, "--format", "merged-bf16", *options)
    halfbyte("export", adapter, in_nvfp4, "--format", "merged-nvfp4", *options)

    def score_halfbyte(*arguments):
        return torch.tensor(halfbyte("score", *arguments, rows=[{"input_ids": TOKENS}])[0]["logprobs"])

    adapted, exact = score_halfbyte(*options, "--adapter", adapter), compute_logprobs(load_strictly(in_bf16), TOKENS)
    rounded = compute_logprobs(AutoModelForCausalLM.from_pretrained(in_bf16), TOKENS)
    error, bf16_error, effect = (
        (scores - exact).abs().mean() for scores in (adapted, rounded, score_halfbyte(*options))
    )
    print(f"transformers on the merge is off by {error:.4f}; bf16 costs {bf16_error:.4f}, the effect is {effect:.4f}")
    assert error < min(1.5 * bf16_error, effect / 10)

    assert_logprobs_match_library(halfbyte, in_bf16, in_nvfp4, decode_by_modelopt)
    quantization_error = (score_halfbyte(*options) - compute_logprobs(load_strictly(source), TOKENS)).abs().mean()
    assert (score_halfbyte("--model", in_nvfp4) - adapted).abs().mean() < min(1.5 * quantization_error, effect)
    converter = ModelOptConverter.from_pretrained(in_nvfp4)
    convert_checkpoint(in_nvfp4, tmp_path / "converted", converter, max_workers=1, device="cpu")
