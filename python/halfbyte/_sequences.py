"""The sequences that an engine generates and scores."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from . import _native

PerToken = float | Sequence[float]


class Sample(NamedTuple):
    """One completion of a prompt."""

    input_ids: list[int]
    output_ids: list[int]
    """The generated tokens. They end with the stop token, unless `truncated`."""
    logprobs: list[float]
    """The log-probabilities of `output_ids`, after the temperature and before top-k and top-p."""
    text: str
    """The decoded completion without special tokens. It is empty if the model has no tokenizer."""
    truncated: bool


class Tokens(NamedTuple):
    """A sequence in which only some tokens are scored."""

    ids: Sequence[int]
    mask: Sequence[int]
    """True or 1 for each token to score. The first token has no context, so it cannot be scored."""


class Scores(NamedTuple):
    """One entry for each scored token."""

    logprobs: list[float]
    entropies: list[float]


class Slopes(NamedTuple):
    """The gradients of a loss with respect to `Scores`. A single number applies to every token."""

    logprobs: PerToken
    entropies: PerToken = 0.0


Scorable = Sample | Tokens | Sequence[int]


def convert_to_list(values: Any) -> Any:
    """Converts an array or a tensor to a list, and returns anything else unchanged."""
    return values.tolist() if hasattr(values, "tolist") else values


def get_targets(index: int, sequence: Scorable) -> tuple[Sequence[int], Sequence[int]]:
    if isinstance(sequence, Sample):
        ids = sequence.input_ids + sequence.output_ids
        return ids, range(len(sequence.input_ids), len(ids))
    if isinstance(sequence, Tokens):
        ids, mask = convert_to_list(sequence.ids), convert_to_list(sequence.mask)
        if len(mask) != len(ids) or not set(mask) <= {0, 1} or (mask and mask[0]):
            raise _native.InvalidInputError(
                f"sequence {index}: the mask must have a 0 or 1 for each token, and 0 for the first"
            )
        return ids, [position for position, is_scored in enumerate(mask) if is_scored]
    ids = convert_to_list(sequence)
    if not isinstance(ids, Sequence) or isinstance(ids, str) or (ids and not hasattr(ids[0], "__index__")):
        raise TypeError(f"sequence {index} is not a Sample, Tokens or a list of token ids")
    return ids, range(1, len(ids))
