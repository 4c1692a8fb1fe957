"""halfbyte beside transformers and PEFT: real models from the hub, and tiny ones of every family."""

import json
import re

import pytest
import torch
from conftest import ROOT, read_jsonl
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "Why is the sky blue?",
    "Write a Python function that adds two numbers.",
    "Übersetze ins Englische: Der Bär schläft. 🐻",
    "What is 17 * 23? Show your work.",
    "Reverse the word order: house night water",
    "Name three rivers in Africa.",
    "Tell a very short story about a lighthouse.",
    "What does `git rebase` do?",
]
TINY = {
    "vocab_size": 49152,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "initializer_range": 0.08,
    "eos_token_id": 2,
}
EXPERTS = {"num_experts_per_tok": 4, "moe_intermediate_size": 64}
MLA_SIZES = {
    "num_key_value_heads": 2,
    "q_lora_rank": 128,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 64,
}
# Every token uses every expert and every key, so that rounding cannot change a top-k selection.
FAMILIES = {
    "llama": {},
    "qwen3": {},
    "granitemoe": {"num_local_experts": 4, **EXPERTS},
    "qwen3_moe": {"num_experts": 4, "mlp_only_layers": [0], **EXPERTS},
    "glm_moe_dsa": {"n_routed_experts": 4, "first_k_dense_replace": 1, "index_n_heads": 2, **MLA_SIZES, **EXPERTS},
}


@torch.no_grad()
def compute_logprobs(model, tokens):
    logits = model(torch.tensor([tokens])).logits[0, :-1].float()
    return logits.log_softmax(-1).gather(-1, torch.tensor(tokens[1:])[:, None])[:, 0]


@pytest.mark.parametrize("name", [GRANITE, SMOL])
def test_real_model_is_as_close_to_float32_as_transformers_in_bf16(halfbyte, name):
    # Without a system message, Granite's template would insert today's date.
    system = {"role": "system", "content": "You are a helpful assistant."}
    chats = [[system, {"role": "user", "content": question}] for question in QUESTIONS]
    options = ["--model", name, "--experts", "bf16"]
    samples = halfbyte("generate", *options, "--max-tokens", 48, rows=[{"messages": chat} for chat in chats])

    tokenizer = AutoTokenizer.from_pretrained(name)
    for chat, sample in zip(chats, samples, strict=True):
        assert sample["input_ids"] == tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        assert sample["text"] == tokenizer.decode(sample["output_ids"], skip_special_tokens=True)

    def select_completions(scores):
        return torch.cat([row[len(sample["input_ids"]) - 1 :] for row, sample in zip(scores, samples, strict=True)])

    def score_reference(dtype):
        model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        return select_completions(
            [compute_logprobs(model, sample["input_ids"] + sample["output_ids"]) for sample in samples]
        )

    actual = select_completions([torch.tensor(row["logprobs"]) for row in halfbyte("score", *options, rows=samples)])
    exact = score_reference(torch.float32)
    error, bf16_error = ((scores - exact).abs().mean() for scores in (actual, score_reference(torch.bfloat16)))
    print(f"{name}, {len(exact)} tokens: halfbyte is off by {error:.4f}, transformers in bf16 by {bf16_error:.4f}")
    assert error <= bf16_error


def test_sft_then_rl_from_the_examples_gives_an_adapter_that_peft_runs(halfbyte, tmp_path):
    halfbyte("train", "examples/sft.toml", f"out={tmp_path}/sft", "steps=6", "optim.lr=3e-4", "data.eval=[]")
    halfbyte(
        "train", "examples/rl.toml", f"adapter={tmp_path}/sft/adapter", f"out={tmp_path}/rl", "steps=2", "data.eval=[]"
    )
    # One long chat, because PEFT merges every expert's LoRA weights anew in each pass.
    chat = [{"role": "system", "content": "Be brief."}]
    for row in read_jsonl(ROOT / "examples/quickstart/eval.jsonl")[:8]:
        chat += [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["label"]}]
    tokens, adapter = (
        AutoTokenizer.from_pretrained(GRANITE).apply_chat_template(chat)["input_ids"],
        tmp_path / "rl/adapter",
    )
    [actual] = halfbyte(
        "score", "--model", GRANITE, "--adapter", adapter, "--experts", "bf16", rows=[{"input_ids": tokens}]
    )

    def score_reference(dtype):
        base = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=dtype)
        return compute_logprobs(base, tokens), compute_logprobs(PeftModel.from_pretrained(base, adapter), tokens)

    (base_logprobs, exact), (_, rounded) = score_reference(torch.float32), score_reference(torch.bfloat16)
    error, noise, effect = (
        (scores - exact).abs().mean() for scores in (torch.tensor(actual["logprobs"]), rounded, base_logprobs)
    )
    print(f"halfbyte is off by {error:.4f}, PEFT in bf16 by {noise:.4f}; the adapter's effect is {effect:.4f}")
    assert error <= noise and effect > 3 * noise


@pytest.fixture(params=FAMILIES)
def tiny_model(request, tmp_path):
    torch.manual_seed(0)
    config = AutoConfig.for_model(request.param, **{**TINY, **FAMILIES[request.param]})
    AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(tmp_path / "model")
    AutoTokenizer.from_pretrained(SMOL).save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def assert_same_policy(halfbyte, model, adapter):
    """Both sides agree, and the adapter's effect is many times what they differ by."""
    tokens = list(range(100, 170))
    base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    base_logprobs = compute_logprobs(base, tokens)
    expected = compute_logprobs(PeftModel.from_pretrained(base, adapter), tokens)
    [actual] = halfbyte(
        "score", "--model", model, "--adapter", adapter, "--experts", "bf16", rows=[{"input_ids": tokens}]
    )
    error = (torch.tensor(actual["logprobs"]) - expected).abs().mean()
    assert error < 0.02
    assert (expected - base_logprobs).abs().mean() > 10 * error


def test_adapters_pass_from_peft_to_halfbyte_and_back(halfbyte, tiny_model, tmp_path):
    base = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)
    names = [name for name, _ in base.named_parameters() if not re.search("k_proj|kv_b_proj|indexer", name)]
    targets = {
        "target_modules": [name.removesuffix(".weight") for name in names if name.endswith("_proj.weight")],
        "target_parameters": [name for name in names if name.endswith("_proj")] or None,
    }
    config = LoraConfig(r=5, lora_alpha=7, init_lora_weights=False, **targets)
    get_peft_model(base, config).save_pretrained(tmp_path / "theirs")
    assert_same_policy(halfbyte, tiny_model, tmp_path / "theirs")

    (tmp_path / "data.jsonl").write_text(json.dumps({"prompt": "Hello", "label": "world"}))
    run = 'model = "model"\nadapter = "theirs"\nout = "run"\nsteps = 1\ndata.train = "data.jsonl"\nrl.max_tokens = 2'
    (tmp_path / "run.toml").write_text(run)
    halfbyte("train", tmp_path / "run.toml")
    assert_same_policy(halfbyte, tiny_model, tmp_path / "run/adapter")


def test_peft_reads_attention_and_shared_outer_weights(halfbyte, tiny_model, tmp_path):
    (tmp_path / "data.jsonl").write_text(json.dumps({"prompt": "Hello", "completion": " to all the world"}))
    run = 'model = "model"\nout = "run"\nsteps = 2\ndata.train = "data.jsonl"\noptim.lr = 0.01\nsft.batch_size = 1'
    (tmp_path / "run.toml").write_text(run + '\n[lora]\ntargets = ["mlp", "attention"]\nlayout = "shared-outer"')
    halfbyte("train", tmp_path / "run.toml")
    assert_same_policy(halfbyte, tiny_model, tmp_path / "run/adapter")

    halfbyte("export", tmp_path / "run/adapter", tmp_path / "per-expert", "--format", "per-expert")
    # PEFT has no per-expert layout for Granite.
    if AutoConfig.from_pretrained(tiny_model).model_type != "granitemoe":
        assert_same_policy(halfbyte, tiny_model, tmp_path / "per-expert")
    halfbyte("export", tmp_path / "per-expert", tmp_path / "fused", "--format", "peft")
    assert_same_policy(halfbyte, tiny_model, tmp_path / "fused")
