"""Rewards for the task of reversing words, in the form that TRL's GRPOTrainer takes.

Each gets lists with one entry per sample, and the data's columns by name. A completion of a chat is a list of messages.
"""

import re
from typing import Any

Chat = list[dict[str, str]]


def words_in_place(completions: list[Chat], label: list[str], **kwargs: Any) -> list[float]:
    """Returns the fraction of words that are at the same position as in the label."""
    rewards = []
    for completion, expected in zip(completions, label, strict=True):
        actual_words, expected_words = (
            re.findall(r"\w+", text.lower()) for text in (completion[0]["content"], expected)
        )
        rewards.append(
            sum(a == b for a, b in zip(actual_words, expected_words, strict=False))
            / max(len(actual_words), len(expected_words))
        )
    return rewards


def plain_sentence(completions: list[Chat], **kwargs: Any) -> list[float]:
    """Returns 1 for lower-case words and a full stop, with nothing around them."""
    return [float(bool(re.fullmatch(r"[a-z]+( [a-z]+)*\.", completion[0]["content"]))) for completion in completions]
