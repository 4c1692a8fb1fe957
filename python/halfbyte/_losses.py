"""The loss arguments of `Engine.forward_backward`."""

import functools
import importlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, get_args

from ._json import encode_json
from ._native import InvalidInputError
from ._sequences import PerToken, Sample, Scorable, Scores, Slopes, convert_to_list

LossName = Literal["cross-entropy", "grpo", "dapo", "dr-grpo", "gspo", "cispo"]
LossGradient = Callable[[int, Scores], PerToken | Slopes]
# The second argument is a `Scores` of tensors, and the result is a scalar tensor.
TorchLoss = Callable[[int, Any], Any]
NativeCallback = Callable[[int, list[float], list[float]], tuple[list[float], list[float]]]

# The keys of the run file's `[rl]` table that define a policy loss.
_OPTION_NAMES = ("reduction", "clip_low", "clip_high", "kl_coef", "kl_estimator", "entropy_coef", "max_tokens")
_POLICY_ARGUMENT_NAMES = ("advantages", "old_logprobs", "reference_logprobs", "loss_options")


class LossArguments(NamedTuple):
    """The arguments of the same names of `Engine.forward_backward`."""

    loss: LossName | None
    torch_loss: TorchLoss | None
    loss_gradient: LossGradient | None
    advantages: Iterable[float] | None
    old_logprobs: Iterable[Sequence[float]] | None
    reference_logprobs: Iterable[Sequence[float]] | None
    loss_options: Mapping[str, Any] | None

    def create_native_loss(self, sequences: list[Scorable], target_counts: list[int]) -> str | NativeCallback:
        """Returns a `LossArgument` of `loss.rs`."""
        self._validate_combination()
        if self.loss_gradient is not None:
            return functools.partial(_call_loss_gradient, self.loss_gradient)
        if self.torch_loss is not None:
            return functools.partial(_call_loss_gradient, _differentiate_loss(self.torch_loss))
        if self.loss == "cross-entropy":
            return encode_json("cross_entropy")
        options = self.loss_options or {}
        if unknown_names := options.keys() - _OPTION_NAMES:
            raise InvalidInputError(f"`loss_options` has `{min(unknown_names)}`; its keys are {_OPTION_NAMES}")
        inputs = self._list_policy_inputs(sequences, target_counts)
        return encode_json({"policy": {"options": {**options, "algorithm": self.loss}, "sequences": inputs}})

    def _validate_combination(self) -> None:
        if callable(self.loss):
            raise TypeError(
                "`loss` is the name of a loss, not a function. Pass a function that returns the gradient, as earlier "
                "versions required, as `loss_gradient=`; pass one that returns the loss as `torch_loss=`"
            )
        if sum(value is not None for value in (self.loss, self.torch_loss, self.loss_gradient)) != 1:
            raise TypeError("pass exactly one of `loss`, `torch_loss` and `loss_gradient`")
        if self.loss is not None and self.loss not in get_args(LossName):
            raise InvalidInputError(f"`loss` is {self.loss!r}; expected one of {get_args(LossName)}")
        for name in _POLICY_ARGUMENT_NAMES:
            if self.loss in (None, "cross-entropy") and getattr(self, name) is not None:
                raise TypeError(f'`{name}` applies only to a policy loss, such as loss="grpo"')

    def _list_policy_inputs(self, sequences: list[Scorable], target_counts: list[int]) -> list[dict[str, Any]]:
        old_logprobs = self.old_logprobs
        if old_logprobs is None:
            old_logprobs = [sequence.logprobs for sequence in sequences if isinstance(sequence, Sample)]
        inputs: list[dict[str, Any]] = [{} for _ in sequences]
        for entry, advantage in zip(
            inputs, _list_per_sequence("advantages", self.advantages, len(inputs)), strict=True
        ):
            if not isinstance(advantage, (int, float)) or not math.isfinite(advantage):
                raise InvalidInputError(f"`advantages` must have one finite number per sequence, but has {advantage!r}")
            entry["advantage"] = float(advantage)
        for name, rows in ("old_logprobs", old_logprobs), ("reference_logprobs", self.reference_logprobs):
            for index, row in enumerate([] if rows is None else _list_per_sequence(name, rows, len(inputs))):
                inputs[index][name] = _validate_values(index, row, target_counts[index], f"`{name}` has", "values")
        return inputs


def _list_per_sequence(name: str, values: Iterable[Any] | None, sequence_count: int) -> list[Any]:
    entries = [] if values is None else list(map(convert_to_list, values))
    if len(entries) != sequence_count:
        raise InvalidInputError(f"`{name}` has {len(entries)} entries for {sequence_count} sequences")
    return entries


def _validate_values(index: int, values: Iterable[Any], token_count: int, subject: str, noun: str) -> list[float]:
    """Returns `values`, which must be one finite number per token. `subject` and `noun` describe them in errors."""
    numbers = list(map(float, values))
    if len(numbers) != token_count:
        raise InvalidInputError(f"sequence {index}: {subject} {len(numbers)} {noun} for {token_count} tokens")
    if not all(map(math.isfinite, numbers)):
        raise InvalidInputError(f"sequence {index}: {subject} {noun} that are not finite")
    return numbers


def _call_loss_gradient(
    loss_gradient: LossGradient, index: int, logprobs: list[float], entropies: list[float]
) -> tuple[list[float], list[float]]:
    token_count = len(logprobs)

    def expand_gradients(gradients: Any) -> list[float]:
        if getattr(gradients, "grad_fn", None) is not None and gradients.ndim == 0:
            raise TypeError("`loss_gradient` returned a differentiable scalar; pass a loss as `torch_loss=`")
        gradients = convert_to_list(gradients)
        gradients = gradients if isinstance(gradients, Iterable) else [gradients] * token_count
        return _validate_values(index, gradients, token_count, "the loss has", "gradients")

    result = loss_gradient(index, Scores(logprobs, entropies))
    slopes = result if isinstance(result, Slopes) else Slopes(result)
    return expand_gradients(slopes.logprobs), expand_gradients(slopes.entropies)


def _differentiate_loss(torch_loss: TorchLoss) -> LossGradient:
    try:
        torch = importlib.import_module("torch")
    except ImportError as error:
        raise ImportError("`torch_loss` requires PyTorch; install it, or pass `loss` or `loss_gradient`") from error

    def compute_gradients(index: int, scores: Scores) -> Slopes:
        with torch.inference_mode(False), torch.enable_grad():
            tensors = [torch.tensor(column, dtype=torch.float32, requires_grad=True) for column in scores]
            value = torch_loss(index, Scores(*tensors))
            is_differentiable = isinstance(value, torch.Tensor) and value.numel() == 1 and value.requires_grad
            gradients = torch.autograd.grad(value, tensors, allow_unused=True) if is_differentiable else ()
        if all(gradient is None for gradient in gradients):
            raise InvalidInputError(
                f"sequence {index}: `torch_loss` must return a scalar tensor that depends on `scores`, not {value!r:.200}"
            )
        return Slopes(*(0.0 if gradient is None else gradient for gradient in gradients))

    return compute_gradients
