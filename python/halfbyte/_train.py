"""`halfbyte.train`."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from . import _native
from ._json import encode_json
from ._signals import interrupt_on_termination

RewardTerm = Callable[..., Any] | str | Mapping[str, Any]


def train(
    config: str | os.PathLike[str] | Mapping[str, Any],
    reward: RewardTerm | Sequence[RewardTerm] | None = None,
    *,
    overrides: Mapping[str, Any] | Sequence[str] = (),
) -> Path:
    """Runs or resumes a run, as `halfbyte train` does, and returns the directory of its adapter or trained model.

    `config` is a run file, or its tables as dicts. `overrides` is like `{"rl.samples": 8}` or `["rl.samples=8"]`.
    `reward` replaces `rl.reward`, and may hold callables wherever that holds `file.py:function`. They run on the
    calling thread. Ctrl-C saves the last completed step and then raises `KeyboardInterrupt`. Other termination
    signals save too, and raise `SystemExit`.
    """
    # This imports asyncio, which takes longer to import than the command takes to start.
    from ._hosted_reward import HostedReward, enforce_timeouts

    if isinstance(overrides, Mapping):
        reward = overrides.get("rl.reward") if reward is None else reward
    overrides = format_overrides(overrides)
    if isinstance(config, Mapping) and isinstance(table := config.get("rl"), Mapping) and "reward" in table:
        reward = table["reward"] if reward is None and not any(map(_sets_reward, overrides)) else reward
        config = {**config, "rl": {**table, "reward": None}}

    hosted_rewards: list[HostedReward] = []

    def replace_callables(term: Any) -> Any:
        if isinstance(term, Mapping):
            return {
                key: replace_callables(value) if key == "use" else value
                for key, value in term.items()
                if value is not None
            }
        if callable(term):
            hosted_rewards.append(HostedReward(term))
            return f"<callable>:{hosted_rewards[-1].name}"
        return term

    if reward is not None:
        terms = (
            [replace_callables(term) for term in reward]
            if isinstance(reward, (list, tuple))
            else replace_callables(reward)
        )
        overrides = [format_override("rl.reward", terms), *(text for text in overrides if not _sets_reward(text))]
    source = encode_json(config) if isinstance(config, Mapping) else os.path.expanduser(config)
    try:
        with interrupt_on_termination(), enforce_timeouts(hosted_rewards):
            return _native.run_training(source, not isinstance(config, Mapping), overrides, hosted_rewards)
    except _native.Error as error:
        raise error from next((hosted.last_error for hosted in hosted_rewards if hosted.last_error), error.__cause__)


def format_overrides(overrides: Mapping[str, Any] | Sequence[str]) -> list[str]:
    """Returns `key=value` strings. A mapping's `rl.reward` is omitted, since it can hold callables."""
    if isinstance(overrides, Mapping):
        return [format_override(key, value) for key, value in overrides.items() if key != "rl.reward"]
    return [overrides] if isinstance(overrides, str) else list(overrides)


def _sets_reward(text: str) -> bool:
    return text.partition("=")[0].strip() == "rl.reward"


def format_override(key: str, value: Any) -> str:
    if value is None:
        raise _native.InvalidInputError(f"the override `{key}` is None; omit it to keep the config's value")
    return f"{key}={_native.format_toml_value(encode_json(value))}"
