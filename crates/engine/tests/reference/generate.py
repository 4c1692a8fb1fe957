"""Writes the float32 log-probabilities and LoRA gradients that transformers and PEFT compute for two tiny models.

The output has the format of the oracles in HALFBYTE_ORACLES, without the base weights: those are a function of each
tensor's name and shape, which `create_testkit_tensor` and the `testkit` crate both implement. Every token uses every
expert and every key, so that rounding cannot change a top-k selection.

Run it with the packages of tests/requirements.txt: python crates/engine/tests/reference/generate.py
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

TOKEN_COUNT = 48
COMMON_CONFIG = {
    "vocab_size": 99,
    "hidden_size": 128,
    "intermediate_size": 128,
    "moe_intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_experts_per_tok": 4,
    "norm_topk_prob": True,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "eos_token_id": 0,
    "tie_word_embeddings": False,
}
FAMILY_CONFIGS = {
    "qwen3_moe": {"num_experts": 4, "num_key_value_heads": 1, "head_dim": 64},
    "glm_moe_dsa": {
        "n_routed_experts": 4,
        "n_shared_experts": 1,
        "first_k_dense_replace": 1,
        "routed_scaling_factor": 1.5,
        "num_key_value_heads": 2,
        "q_lora_rank": 128,
        "kv_lora_rank": 64,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 64,
        "index_n_heads": 2,
        "index_head_dim": 128,
        "index_topk": 512,
        "indexer_types": ["full", "shared"],
    },
}
ATTENTION_TARGETS = {
    "qwen3_moe": ["q_proj", "k_proj", "v_proj", "o_proj"],
    "glm_moe_dsa": ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"],
}


def fold_in(key, indices):
    """Implements `RngKey::fold_in` for each of `indices`."""
    bits = key + (np.array(indices, dtype=np.uint64, ndmin=1) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def create_testkit_tensor(name, shape):
    """Returns the values that `testkit::create_tensors` gives the tensor `name`."""
    key = fold_in(np.uint64(0), 0)
    for byte in name.removesuffix(".weight").encode():
        key = fold_in(key, byte)
    uniform = (fold_in(key, np.arange(shape.numel())) >> np.uint64(40)).astype(np.float32) / 2**23 - 1
    values = 1 + uniform * np.float32(0.3) if len(shape) == 1 else uniform * np.sqrt(np.float32(3 / shape[-1]))
    return torch.from_numpy(values).reshape(shape).bfloat16()


def create_model(config):
    """Returns the model of `config` in float32, with the weights of `testkit`."""
    with tempfile.TemporaryDirectory() as directory:
        # Saving a model gives the tensor names and shapes of a Hub checkpoint.
        AutoModelForCausalLM.from_config(AutoConfig.for_model(**config)).save_pretrained(directory)
        path = Path(directory, "model.safetensors")
        save_file({name: create_testkit_tensor(name, tensor.shape) for name, tensor in load_file(path).items()}, path)
        return AutoModelForCausalLM.from_pretrained(
            directory, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
        )


def compute_logprobs(model, input_ids):
    logits = model(input_ids[None]).logits[0, :-1]
    return logits.log_softmax(-1).gather(-1, input_ids[1:, None])[:, 0]


def write_reference(family):
    torch.manual_seed(0)
    config = {"model_type": family, **COMMON_CONFIG, **FAMILY_CONFIGS[family]}
    model = create_model(config)
    input_ids = torch.randint(config["vocab_size"], (TOKEN_COUNT,))
    expected = {"input_ids": input_ids, "base.logprobs": compute_logprobs(model, input_ids).detach()}

    lora_config = LoraConfig(
        r=2,
        lora_alpha=4,
        target_modules=ATTENTION_TARGETS[family],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
    )
    model = get_peft_model(model, lora_config)
    parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    for parameter in parameters.values():
        parameter.data = torch.empty_like(parameter).uniform_(-0.15, 0.15).bfloat16().float()
    logprobs = compute_logprobs(model, input_ids)
    (-logprobs.mean()).backward()
    expected["adapter.logprobs"] = logprobs.detach()
    for name, parameter in parameters.items():
        # The conversion to bf16 below modifies `parameter.grad` in place.
        expected[f"grad.{name.replace('.default', '')}"] = parameter.grad.clone()

    output_directory = Path(__file__).parent / family
    model.peft_config["default"].base_model_name_or_path = f"tiny-{family}"
    model.bfloat16().save_pretrained(output_directory / "adapter", save_embedding_layers=False)
    (output_directory / "adapter/README.md").unlink()
    (output_directory / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    save_file(expected, output_directory / "expected.safetensors")


if __name__ == "__main__":
    for family in FAMILY_CONFIGS:
        write_reference(family)
