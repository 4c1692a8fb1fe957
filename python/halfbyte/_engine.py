"""`halfbyte.Engine`."""

import datetime
import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from . import _native
from ._checkpoint import finish_pending_save, save_checkpoint
from ._json import encode_json
from ._losses import LossArguments, LossGradient, LossName, TorchLoss
from ._sequences import Sample, Scorable, Scores, convert_to_list, get_targets

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int] | Mapping[str, Any]


class Engine:
    """One copy of a model's weights, with an adapter and its optimizer.

    The arguments mean what the run file's keys of the same names do. Give `lora`, such as `{"rank": 8}`, to train a new
    adapter, or `adapter` to run or train one that exists. `lora={"rank": 0}` trains all weights. Methods release the
    GIL, and calls from several threads run one at a time.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        adapter: str | os.PathLike[str] | None = None,
        lora: Mapping[str, Any] | None = None,
        seed: int = 0,
        device: Literal["auto", "cpu", "cuda"] = "auto",
        chat: bool = False,
        system: str | None = None,
        chat_template: str | os.PathLike[str] | None = None,
        date: datetime.date | str | None = None,
        micro_batch_tokens: int | None = None,
        allow_other_base_model: bool = False,
        experts: Literal["nvfp4", "bf16"] | None = None,
        scaling: Literal["four-over-six", "plain"] | None = None,
        error: Literal["mse", "mae"] | None = None,
        scale_max: Literal[256, 448] | None = None,
        fast_error: bool | None = None,
        activations: Literal["bf16", "nvfp4"] | None = None,
        activation_scaling: Literal["four-over-six", "plain"] | None = None,
        keep_first: int | None = None,
        keep_last: int | None = None,
        keep: str | Sequence[str] | None = None,
        shared_experts: bool | None = None,
        backward: Literal["dequantized", "high-precision"] | None = None,
    ) -> None:
        model_path = Path(model).expanduser()
        settings = {
            # Adapters record the model, so a directory gets its canonical path. Any other name is a Hub id.
            "model": model_path.resolve() if model_path.is_dir() else model,
            "adapter": None if adapter is None else Path(adapter).expanduser().resolve(),
            "lora": lora,
            "seed": seed,
            "device": device,
            "chat_template": None if chat_template is None else Path(chat_template).expanduser().resolve(),
            "date": date,
            "experts": experts,
            "scaling": scaling,
            "error": error,
            "scale_max": scale_max,
            "fast_error": fast_error,
            "activations": activations,
            "activation_scaling": activation_scaling,
            "keep_first": keep_first,
            "keep_last": keep_last,
            "keep": [keep] if isinstance(keep, str) else keep,
            "shared_experts": shared_experts,
            "backward": backward,
            "micro_batch_tokens": micro_batch_tokens,
            "allow_other_base_model": allow_other_base_model,
            "chat": chat,
            "system": system,
        }
        self._native = _native.Engine(encode_json(settings))
        self._lock = threading.RLock()

    @property
    def stop_tokens(self) -> list[int]:
        """The tokens that end a completion."""
        return self._native.get_stop_token_ids()

    @property
    def updates(self) -> int:
        """The number of optimizer steps, including those before a `load`."""
        with self._lock:
            return self._native.get_optimizer_step_count()

    def encode(self, prompt: Prompt, *, add_generation_prompt: bool = True) -> list[int]:
        """Tokenizes a string, a list of messages, or an example as data files have it."""
        prompt = convert_to_list(prompt)
        is_ids = isinstance(prompt, (list, tuple, range)) and all(hasattr(token, "__index__") for token in prompt)
        if is_ids:
            prompt = {"input_ids": list(prompt)}
        row = prompt if isinstance(prompt, Mapping) else {"prompt": prompt}
        return self._native.encode(encode_json(row), add_generation_prompt)

    def decode(self, tokens: Sequence[int]) -> str:
        """Detokenizes `tokens`, including special ones."""
        return self._native.decode(convert_to_list(tokens))

    def sample(
        self,
        prompts: Iterable[Prompt],
        *,
        samples: int = 1,
        max_tokens: int = 256,
        temperature: float = 1.0,
        top_p: float = 1.0,
        top_k: int = 0,
        seed: int | None = None,
        stop_tokens: Sequence[int] | None = None,
    ) -> list[list[Sample]]:
        """Generates a group of `samples` completions for each prompt.

        Without `seed`, each call uses new random numbers, which derive from the engine's seed. With it, the samples are those of
        `halfbyte generate --seed`.
        """
        if isinstance(prompts, (str, Mapping)):
            raise TypeError("`prompts` must be a list of prompts")
        encoded = []
        for index, prompt in enumerate(prompts):
            try:
                encoded.append(self.encode(prompt))
            except _native.Error as error:
                raise type(error)(f"prompt {index}: {error}") from None
        settings = {
            "samples": samples,
            "max_tokens": max_tokens,
            "seed": seed,
            "stop_tokens": stop_tokens,
            "temperature": temperature,
            "top_p": top_p,
            "top_k": top_k,
        }
        with self._lock:
            completions = self._native.sample(encoded, encode_json(settings))
        all_samples = [
            Sample(encoded[index // samples], output_ids, logprobs, text or "", is_truncated)
            for index, (output_ids, logprobs, text, is_truncated) in enumerate(completions)
        ]
        return [all_samples[start : start + samples] for start in range(0, len(all_samples), samples)]

    def score(self, sequences: Iterable[Scorable], *, temperature: float = 1.0) -> list[Scores]:
        """Scores a `Sample`'s output, the masked tokens of `Tokens`, or all but the first of a list of ids."""
        targets = [get_targets(index, sequence) for index, sequence in enumerate(sequences)]
        with self._lock:
            return [Scores(*columns) for columns in self._native.score(targets, temperature)]

    def forward_backward(
        self,
        sequences: Iterable[Scorable],
        loss: LossName | None = None,
        *,
        advantages: Iterable[float] | None = None,
        old_logprobs: Iterable[Sequence[float]] | None = None,
        reference_logprobs: Iterable[Sequence[float]] | None = None,
        loss_options: Mapping[str, Any] | None = None,
        torch_loss: TorchLoss | None = None,
        loss_gradient: LossGradient | None = None,
        temperature: float = 1.0,
    ) -> list[Scores]:
        """Adds a loss's gradient to the gradients of the trainable parameters, and returns what `score` would.

        Exactly one of three arguments defines the loss:

        - `loss` names a built-in one. The policy losses take one of `advantages` per sequence; `old_logprobs`, which
          default to those of each `Sample`; `reference_logprobs`; and the run file's loss keys as `loss_options`.
        - `torch_loss(index, scores)` returns one sequence's term of the loss, which PyTorch differentiates.
        - `loss_gradient(index, scores)` returns the derivative of the loss with respect to each log-probability.

        The functions are called in no particular order. If the computation fails or is interrupted, all gradients since
        the last `optim_step` are zeroed.
        """
        sequences = list(sequences)
        targets = [get_targets(index, sequence) for index, sequence in enumerate(sequences)]
        arguments = LossArguments(
            loss, torch_loss, loss_gradient, advantages, old_logprobs, reference_logprobs, loss_options
        )
        native_loss = arguments.create_native_loss(sequences, [len(positions) for _, positions in targets])
        with self._lock:
            return [Scores(*columns) for columns in self._native.forward_backward(targets, temperature, native_loss)]

    def optim_step(
        self,
        *,
        lr: float,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        max_grad_norm: float | None = None,
    ) -> float:
        """Applies the gradients with AdamW and zeroes them. Returns their norm before clipping.

        An omitted argument has the run file's default.
        """
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "max_grad_norm": max_grad_norm}
        with self._lock:
            return self._native.optim_step(
                encode_json({key: value for key, value in settings.items() if value is not None})
            )

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Writes the adapter and the optimizer's state, and returns the adapter's PEFT directory within `folder`.

        If all weights train, it writes the master weights and a model to serve, and returns that model's directory.
        """
        with self._lock:
            return save_checkpoint(Path(folder).expanduser(), self._native.save)

    def load(self, folder: str | os.PathLike[str]) -> None:
        """Restores what `save` wrote, or a run's checkpoint."""
        directory = Path(folder).expanduser()
        with self._lock:
            finish_pending_save(directory)
            self._native.load(directory)
