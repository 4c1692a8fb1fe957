"""`on_error` of rewards and environments."""

from pathlib import Path

import pytest
from conftest import read_jsonl
from halfbyte import ExternalError, train


def test_resumed_run_skips_the_failing_samples(project):
    failing_completions = []

    def compute_rewards(completions, trainer_state):
        # Of the second step's 8 samples, the first group and one more sample always fail.
        if trainer_state.global_step == 1:
            if len(failing_completions) < 5 and completions[0] not in failing_completions:
                failing_completions.extend(completions[: 5 - len(failing_completions)])
            assert not any(completion in failing_completions for completion in completions)
        return [len(completions)] * len(completions)

    with pytest.raises(ExternalError, match='on_error = "skip"'):
        train("run.toml", compute_rewards)
    train("run.toml", compute_rewards, overrides={"rl.reward.on_error": "skip"})
    metrics = read_jsonl("out/metrics.jsonl")[2]
    assert (metrics["rollout/skipped_samples"], metrics["rollout/raw_reward"], metrics["train/groups"]) == (5, 3, 1)


def test_run_passes_a_step_without_rewards_but_not_three(project):
    def compute_rewards(completions, trainer_state):
        assert trainer_state.global_step in (0, 2)
        return list(range(len(completions)))

    with pytest.raises(ExternalError, match=r"step 6: .* every sample of 3 consecutive steps"):
        train("run.toml", {"use": compute_rewards, "on_error": "skip"}, overrides={"steps": 9, "eval_every": 0})
    assert [row["train/updates"] for row in read_jsonl("out/metrics.jsonl")[1:]] == [1, 0, 1, 0, 0]


ENVIRONMENT = """
import os, time

class Environment:
    def reset(self, label):
        self.label = label

    def step(self, action):
        if self.label == "0":
            {failure}
        time.sleep(0.2)
        return "", int(self.label), True
"""


@pytest.mark.parametrize("failure", ["1 / 0", "os._exit(1)", "time.sleep(1000)"])
def test_only_the_episodes_that_cause_a_failure_are_skipped(project, failure):
    Path("environment.py").write_text(ENVIRONMENT.format(failure=failure))
    environment = {"use": "environment.py:Environment", "workers": 1, "timeout": 1}
    overrides = {"steps": 1, "rl.prompts": 4, "rl.samples": 2, "rl.env": environment}
    with pytest.raises(ExternalError, match='on_error = "skip"'):
        train("run.toml", overrides=overrides)
    train("run.toml", overrides=overrides | {"rl.env.on_error": "skip"})
    metrics = read_jsonl("out/metrics.jsonl")[-1]
    assert (metrics["rollout/skipped_samples"], metrics["rollout/raw_reward"]) == (2, 2)
    assert (metrics["eval/skipped_samples"], metrics["eval/reward"]) == (1, 2)
