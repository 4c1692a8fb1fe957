"""Reward functions that assert their calling convention, and reward functions that fail."""

import asyncio
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

from slime.utils.types import Sample

print("imported", flush=True)


def trl_raw_text(prompts, completions, completion_ids, level, trainer_state, log_extra, log_metric, **kwargs):
    assert prompts == ["p"] * 2
    assert completion_ids == [[7, 8, 9]] * 2
    assert (trainer_state.global_step, trainer_state.max_steps, trainer_state.epoch) == (4, 10, 0.5)
    log_extra("upper", [text.upper() for text in completions])
    log_metric("size", len(completions))
    return [len(text) * (scale or 1) for text, scale in zip(completions, level, strict=True)]


class ChatReward:
    async def __call__(self, completions, label):
        return [completion == [{"role": "assistant", "content": label[0]}] for completion in completions]


trl_chat = ChatReward()


def score_long_completions(completions, **kwargs):
    return (2.0 if len(text) > 1 else None for text in completions)


def verl_single(data_source, solution_str, ground_truth, extra_info=None, bonus=0):
    assert (data_source, extra_info) == ("sums", {"index": 3, "num_turns": 2, "rollout_reward_scores": {}})
    return {"score": (solution_str == ground_truth) + bonus, "acc": solution_str == ground_truth, "pred": solution_str}


def verl_batch(data_sources, solution_strs, ground_truths, extra_infos):
    assert (data_sources, [info.pop("index") for info in extra_infos]) == (["sums"] * 2, [3] * 2)
    return [float(text == truth) for text, truth in zip(solution_strs, ground_truths, strict=True)]


started_indices = []


async def miles_single(args, sample: Sample, **kwargs):
    assert (sample.prompt, sample.tokens, sample.response_length) == ("p", [1, 2, 7, 8, 9], 3)
    # No call returns until `args.call_count` calls have started.
    started_indices.append(sample.index)
    while len(started_indices) < args.call_count:
        await asyncio.sleep(0.001)
    return -1 if sample.status == Sample.Status.TRUNCATED else sample.metadata["value"]


async def miles_group(args, samples):
    return [sample.response == sample.label for sample in samples]


def use_standard_streams(solution_str):
    print('{"terminated": "no"}', flush=True)
    os.write(1, b"no newline")
    subprocess.run(["sh", "-c", "echo child; cat"], check=True)
    return len(solution_str) + len(sys.stdin.read())


def inject_failure(text):
    if text == "raise":
        return 1 / 0
    if text == "sleep":
        time.sleep(1000)
    if text == "backtrack":
        re.match("(a*)*b", "a" * 100)
    if text == "exit":
        sys.exit(0)
    if text == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    return {"nan": float("nan"), "inf": -float("inf"), "none": None, "text": "1", "huge": 1e300}.get(text, 1.0)


def failing_trl(completions, **kwargs):
    return [inject_failure(text) for text in completions]


def failing_verl(solution_str, **kwargs):
    return inject_failure(solution_str)


async def failing_miles(args, sample):
    return inject_failure(sample.response)


def return_too_few(completions, **kwargs):
    return [1.0]


def return_scalar(completions, **kwargs):
    return 1.0


def unknown_signature(text, answer):
    return 1.0


def hang_with_subprocess(solution_str):
    child = subprocess.Popen(["sleep", "1000"], start_new_session=True)
    Path(solution_str).write_text(f"{os.getppid()} {os.getpid()} {child.pid}\n")
    inject_failure("backtrack")


def return_in_forked_child(solution_str):
    if child_pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1]) + 10 * len(solution_str)
    if solution_str == "exit":
        sys.exit(3)
    return inject_failure(solution_str)


def check_rendered_prompt(args, sample):
    return sample.prompt == "<user>p<assistant>" and sample.messages[0]["content"] == "p"
