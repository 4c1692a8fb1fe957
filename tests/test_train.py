"""`halfbyte.train`, and Python rewards under the command."""

import asyncio
import contextlib
import inspect
import os
import re
import signal
import subprocess
import time
from pathlib import Path

import numpy
import pytest
import torch
from conftest import COMMAND, read_adapter_bytes, read_jsonl, wait_until
from halfbyte import Error, FileError, train


def count_letters(completions, letter, **kwargs):
    return [
        chat[0]["content"].count(expected_letter) for chat, expected_letter in zip(completions, letter, strict=True)
    ]


def count_letters_for_verl(data_source, solution_str, ground_truth, extra_info):
    return {"score": torch.tensor(solution_str.count(extra_info["letter"])), "size": numpy.float32(len(solution_str))}


async def count_letters_for_miles(args, sample):
    await asyncio.sleep(0)
    return sample.response.count(sample.metadata["letter"])


def run_command(*arguments):
    return subprocess.run([COMMAND, *arguments], capture_output=True, text=True, check=False)


def test_callables_of_each_signature_match_a_reward_file(project, small_moe):
    Path("rewards.py").write_text(inspect.getsource(count_letters))
    expected = read_adapter_bytes(run_command("train", "run.toml", "rl.reward=rewards.py:count_letters").stdout.strip())
    assert all(row["train/grad_norm"] > 0 for row in read_jsonl("out/metrics.jsonl")[1:])
    for reward in count_letters, count_letters_for_verl, count_letters_for_miles, "rewards.py:count_letters":
        assert (
            read_adapter_bytes(train("run.toml", reward, overrides={"out": project / f"out-{id(reward)}"})) == expected
        )

    async def train_in_event_loop():
        config = {"model": small_moe, "out": "dict", "steps": 3, "device": "cpu", "lora": {"rank": 4}}
        config["data"] = {"train": Path("data.jsonl"), "system": "Be brief."}
        config["rl"] = {"prompts": 2, "samples": 4, "max_tokens": 6, "reward": count_letters_for_miles}
        return train(config, overrides=["optim.lr=3e-3"])

    assert read_adapter_bytes(asyncio.run(train_in_event_loop())) == expected


def test_callables_and_built_ins_are_summed(project):
    always = {"use": "regex", "pattern": "", "weight": 10}
    train("run.toml", [count_letters, {"use": lambda solution_str: 4, "weight": -0.5, "name": "four"}, always])
    last = read_jsonl("out/metrics.jsonl")[-1]
    assert last["rollout/raw_reward"] == last["rollout/reward/count_letters"] - 2 + 10
    assert last["eval/reward/four"] == 4


def test_resuming_with_another_reward_is_rejected(project):
    train("run.toml", count_letters)
    assert "rl.reward" in run_command("train", "run.toml", "steps=4").stderr
    assert "passed to `halfbyte.train`" in run_command("train", "out/config.toml", "steps=4").stderr
    assert read_jsonl("out/metrics.jsonl")[-1]["step"] == 3


FAILURES = {
    "raises": (lambda: {}["key"], "raised KeyError at .*test_train.py, line"),
    "nan": (lambda: numpy.nan, "NaN"),
    "sleeps": (lambda: time.sleep(1000), "did not return"),
    "backtracks": (lambda: re.match("(a*)*b", "a" * 100), "did not return"),
}


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("name", FAILURES)
def test_reward_failure_names_the_sample(project, name, is_async):
    fail, message = FAILURES[name]
    failing_sample = []

    def compute_rewards(completions, label, trainer_state, **kwargs):
        if trainer_state.global_step == 2 and not failing_sample:
            failing_sample.extend([completions[2], int(label[0]) + 1])
        return [fail() if [chat] == failing_sample[:1] else 1 for chat in completions]

    async def compute_rewards_async(**kwargs):
        return compute_rewards(**kwargs)

    with pytest.raises(Error, match=message) as caught:
        train("run.toml", compute_rewards_async if is_async else compute_rewards, overrides={"rl.reward.timeout": 1})
    assert f"data.jsonl, line {failing_sample[1]}, sample 3 " in str(caught.value)
    assert isinstance(caught.value.__cause__, KeyError) == (name == "raises")
    assert os.listdir("out/checkpoints") == ["step-000002"]


def test_ctrl_c_saves_and_the_same_call_resumes_to_the_same_bytes(project):
    interrupts = [2]

    def interrupt_reward(trainer_state, **kwargs):
        if trainer_state.global_step in interrupts:
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(1000)
        return count_letters(**kwargs)

    with pytest.raises(KeyboardInterrupt):
        train("run.toml", interrupt_reward)
    assert os.listdir("out/checkpoints") == ["step-000002"]
    interrupts.clear()
    assert read_adapter_bytes(train("run.toml", interrupt_reward)) == read_adapter_bytes(
        train("run.toml", interrupt_reward, overrides=["out=uninterrupted"])
    )


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU"])
def test_termination_signal_saves_and_exits(project, name):
    def send_signal(completions, trainer_state):
        if trainer_state.global_step == 1:
            signal.raise_signal(number)
        return [0] * len(completions)

    number = signal.Signals[name]
    signal.signal(number, signal.SIG_DFL)
    with pytest.raises(SystemExit) as caught:
        train("run.toml", send_signal)
    assert caught.value.code == 128 + number
    assert os.listdir("out/checkpoints") == ["step-000001"]
    assert signal.getsignal(number) == signal.SIG_DFL


def test_failed_save_after_ctrl_c_is_raised(project):
    def block_checkpoints_and_interrupt(completions, trainer_state):
        if trainer_state.global_step == 1:
            Path("out/checkpoints").touch()
            raise KeyboardInterrupt
        return [0] * len(completions)

    with pytest.raises(FileError, match="checkpoints"):
        train("run.toml", block_checkpoints_and_interrupt)


HANGING_REWARD = """
import os, pathlib, re, subprocess

def hang_forever(completions, trainer_state, **kwargs):
    if trainer_state.global_step == 1:
        child = subprocess.Popen(["sleep", "1000"])
        pathlib.Path("processes").write_text(f"{os.getppid()} {os.getpid()} {child.pid}\\n")
        re.match("(a*)*b", "a" * 100)
    return [0] * len(completions)
"""


def is_running(process):
    with contextlib.suppress(OSError):
        return bool(Path(f"/proc/{process}/cmdline").read_bytes())


@pytest.mark.parametrize(("stop_signal", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_hung_worker_and_its_children_exit_with_the_command(project, stop_signal, status):
    Path("hanging.py").write_text(HANGING_REWARD)
    (processes := Path("processes")).touch()
    run = subprocess.Popen([COMMAND, "train", "run.toml", "rl.reward=hanging.py:hang_forever", "rl.reward.workers=1"])
    wait_until(lambda: processes.read_text().endswith("\n"))
    assert all(map(is_running, processes.read_text().split()))
    run.send_signal(stop_signal)
    assert run.wait(30) == status
    wait_until(lambda: not any(map(is_running, processes.read_text().split())))


def test_workers_import_from_the_environment_that_halfbyte_is_installed_in(project, monkeypatch):
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    Path("reward.py").write_text("import halfbyte\ndef return_one(solution_str): return 1")
    assert run_command("train", "run.toml", "rl.reward=reward:return_one", "--dry-run").returncode == 0
