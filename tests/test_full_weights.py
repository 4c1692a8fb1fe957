"""The gradient of every weight, beside transformers' with a quantizer written in PyTorch."""

import shutil
from functools import partial

import pytest
import torch
from conftest import write_jsonl
from test_against_transformers import EXPERTS, FAMILIES, TINY, compute_logprobs
from transformers import AutoConfig, AutoModelForCausalLM

ROWS = torch.randint(3, 61, (4, 90), generator=torch.Generator().manual_seed(0)).tolist()
MOE_FAMILIES = [family for family, settings in FAMILIES.items() if EXPERTS.keys() <= settings.keys()]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
# With no decay of the first moment and no clipping, the saved moment is the gradient.
RUN_FILE = """
model = "model"
steps = 1
lora.rank = 0
optim = { lr = 0, betas = [0, 0.9], max_grad_norm = 1e9 }
data.train = "data.jsonl"
sft.batch_size = 4
"""


def make_model(directory, family, output_scale=1.0):
    torch.manual_seed(0)
    sizes = {"vocab_size": 61, "tie_word_embeddings": family in ("llama", "granitemoe")}
    if family == "granitemoe":
        sizes |= {"embedding_multiplier": 3.0, "attention_multiplier": 0.1, "residual_multiplier": 0.5}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **{**TINY, **FAMILIES[family], **sizes}))
    for name, weight in model.named_parameters():
        if weight.dim() == 1:
            torch.nn.init.uniform_(weight, 0.7, 1.3)
        elif "o_proj" in name or "down_proj" in name:
            weight.data *= output_scale
    model.bfloat16().save_pretrained(directory / "model")
    write_jsonl(directory / "data.jsonl", [{"input_ids": row[:1], "output_ids": row[1:]} for row in ROWS])
    (directory / "run.toml").write_text(RUN_FILE)


def fake_quantize(values, amax):
    """Plain NVFP4, as Transformer Engine's reference has it."""
    # `2688 / amax` would multiply by a reciprocal, and so break ties the other way.
    blocks, encode = values.unflatten(-1, (-1, 16)), torch.div(2688, amax)[..., None]
    scales = (blocks.abs().amax(-1, True) * (encode * (1 / 6))).to(torch.float8_e4m3fn).float()
    sizes = (blocks * (1 / (scales * (1 / encode)))).abs()
    middles = (E2M1[1:] + E2M1[:-1]) / 2
    below, above = (torch.bucketize(sizes, middles, right=right) for right in (False, True))
    return (E2M1[torch.where(below % 2 == 0, below, above)] * blocks.sign() * scales / encode).flatten(-2)


class QuantizedGemm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, inputs, weight, activations, backward):
        quantized_inputs = inputs.bfloat16().float()
        quantized_inputs = (
            fake_quantize(quantized_inputs, quantized_inputs.abs().amax(-1, True)) if activations == "nvfp4" else inputs
        )
        operands = quantized_inputs, fake_quantize(weight, weight.abs().max())
        ctx.save_for_backward(*(operands if backward == "dequantized" else (inputs, weight)))
        return (operands[0] @ operands[1].T).bfloat16().float()

    @staticmethod
    def backward(ctx, output_gradient):
        inputs, weight = ctx.saved_tensors
        return output_gradient @ weight, output_gradient.T @ inputs, None, None


def run_experts(experts, modes, hidden, topk_ids, weights):
    """As in Megatron, the routing weight comes before the down projection."""
    output = torch.zeros_like(hidden)
    for expert in topk_ids.unique():
        tokens, topk_positions = torch.where(topk_ids == expert)
        gate, up = QuantizedGemm.apply(hidden[tokens], experts.gate_up_proj[expert], *modes).chunk(2, -1)
        activation = torch.nn.functional.silu(gate) * up * weights[tokens, topk_positions, None]
        output = output.index_add(0, tokens, QuantizedGemm.apply(activation, experts.down_proj[expert], *modes))
    return output


def compute_reference_gradients(directory, *modes):
    model = AutoModelForCausalLM.from_pretrained(directory / "model", dtype=torch.float32)
    for module in model.modules():
        if modes and hasattr(module, "gate_up_proj"):
            module.forward = partial(run_experts, module, modes)
    model(torch.tensor(ROWS), labels=torch.tensor(ROWS)).loss.backward()
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def compute_halfbyte_gradients(halfbyte, directory, *overrides):
    halfbyte("train", directory / "run.toml", f"out={directory}/run", *overrides)
    # Optimizer state has the checkpoint's names, so transformers reads it as a model.
    shutil.copytree(directory / "model", directory / "gradients")
    shutil.copy(
        directory / "run/checkpoints/step-000001/first_moment.safetensors", directory / "gradients/model.safetensors"
    )
    return dict(AutoModelForCausalLM.from_pretrained(directory / "gradients", dtype=torch.float32).named_parameters())


def compute_relative_errors(actual, expected):
    return {name: ((actual[name] - gradient).norm() / gradient.norm()).item() for name, gradient in expected.items()}


@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_in_bf16(halfbyte, tmp_path, family):
    make_model(tmp_path, family)
    errors = compute_relative_errors(
        compute_halfbyte_gradients(halfbyte, tmp_path, "experts=bf16"), compute_reference_gradients(tmp_path)
    )
    print(f"{family}: {len(errors)} gradients, off by at most {max(errors.values()):.4f}")
    assert max(errors.values()) < 0.03, errors


@pytest.mark.parametrize("family", MOE_FAMILIES)
@pytest.mark.parametrize("activations", ["bf16", "nvfp4"])
@pytest.mark.parametrize("backward", ["dequantized", "high-precision"])
def test_gradients_through_nvfp4(halfbyte, tmp_path, family, activations, backward):
    # Quantization can turn a last bit into a full step. With tiny sublayer outputs,
    # both sides round the same inputs to the experts.
    make_model(tmp_path, family, 2**-30 if activations == "nvfp4" else 1)
    actual = compute_halfbyte_gradients(
        halfbyte, tmp_path, "scaling=plain", f"activations={activations}", f"backward={backward}"
    )
    other = "dequantized" if backward == "high-precision" else "high-precision"
    errors, other_errors = (
        compute_relative_errors(actual, compute_reference_gradients(tmp_path, activations, mode))
        for mode in (backward, other)
    )
    print(
        f"{family}: off by at most {max(errors.values()):.4f}, and from the other mode by {max(other_errors.values()):.4f}"
    )
    assert max(errors.values()) < 0.03, errors
    assert max(other_errors.values()) > 0.08


def test_transformers_runs_a_trained_model(halfbyte, tmp_path):
    make_model(tmp_path, "granitemoe")
    halfbyte("train", tmp_path / "run.toml", f"out={tmp_path}/run", "experts=bf16", "optim.lr=1e-3", "steps=3")
    [actual] = halfbyte("score", "--model", tmp_path / "run/model", "--experts", "bf16", rows=[{"input_ids": ROWS[0]}])
    before, after = (
        compute_logprobs(AutoModelForCausalLM.from_pretrained(tmp_path / name, dtype=torch.float32), ROWS[0])
        for name in ("model", "run/model")
    )
    error = (torch.tensor(actual["logprobs"]) - after).abs().mean()
    assert error < 0.02 and (after - before).mean() > 10 * error
