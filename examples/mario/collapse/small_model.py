"""Writes a small mixture of experts with random weights, and a tokenizer for the games' text. It needs transformers."""

# transformers lacks some annotations.
# mypy: disable-error-code="no-untyped-call,call-arg"

import sys

import torch
from tokenizers import Regex, Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, Qwen3MoeConfig, Qwen3MoeForCausalLM

SPECIAL_TOKENS = ["<stop>", "<unknown>", "<user>", "<assistant>"]
WORDS = ["fast", "slow", "clear", "pit", "wall", "enemy", "flag", "x", "run", "jump", "hop", "walk", "wait", "back"]
# As in a real vocabulary, most tokens are wrong answers, to which an entropy bonus can move probability.
VOCAB_SIZE = 1024
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<stop>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def main(output_directory: str) -> None:
    tokens = [*SPECIAL_TOKENS, *WORDS, *"0123456789"]
    tokens += [f"other{index}" for index in range(len(tokens), VOCAB_SIZE)]
    tokenizer = Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}, "<unknown>"))
    digits = pre_tokenizers.Split(Regex("[0-9]"), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), digits])
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<stop>", chat_template=TEMPLATE)
    wrapped.save_pretrained(output_directory)

    torch.manual_seed(0)
    config = Qwen3MoeConfig(
        vocab_size=VOCAB_SIZE,
        hidden_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=64,
        num_experts=8,
        num_experts_per_tok=2,
        moe_intermediate_size=64,
        norm_topk_prob=True,
        eos_token_id=0,
    )
    Qwen3MoeForCausalLM(config).to(torch.bfloat16).save_pretrained(output_directory)


if __name__ == "__main__":
    main(sys.argv[1])
