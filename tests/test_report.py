"""A run's files in real TensorBoard, and its report in a real browser."""

import shutil
import subprocess
from pathlib import Path

import numpy
import pytest
from conftest import COMMAND, read_jsonl, write_jsonl
from halfbyte import train
from playwright.sync_api import sync_playwright
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

MARKUP = '</script></p><img src="x" onerror="document.title=1"><script>document.title=1</script> &amp; {{ 1 }}'


def count_characters(solution_str):
    return len(solution_str)


def assert_events_match_metrics(accumulator):
    expected = {}
    for row in read_jsonl("out/metrics.jsonl"):
        for name in row.keys() - {"step"}:
            expected.setdefault(name, []).append((row["step"], numpy.float32(row[name])))
    accumulator.Reload()
    shown = {
        name: [(event.step, event.value) for event in accumulator.Scalars(name)]
        for name in accumulator.Tags()["scalars"]
    }
    assert {name: points for name, points in shown.items() if points} == expected


def test_tensorboard_shows_each_step_once_after_resuming_from_an_earlier_one(project):
    train("run.toml", count_characters, overrides=["steps=4", "save_every=2"])
    assert_events_match_metrics(live_accumulator := EventAccumulator("out/tensorboard"))
    shutil.rmtree("out/checkpoints/step-000004")
    train("run.toml", count_characters)
    assert read_jsonl("out/metrics.jsonl")[-1]["step"] == 3
    assert_events_match_metrics(EventAccumulator("out/tensorboard"))
    assert_events_match_metrics(live_accumulator)


@pytest.mark.skipif(not shutil.which("chromium"), reason="NOT RUN: there is no chromium on the path")
def test_the_report_shows_two_runs_and_keeps_their_text_as_text(project):
    for seed in 1, 2:
        train("run.toml", count_characters, overrides={"seed": seed, "out": f"runs/seed-{seed}"})
    best, *others = read_jsonl(held_out := "runs/seed-1/rollouts/eval-000003.jsonl")
    write_jsonl(held_out, [{**best, "completion": MARKUP, "prompt": MARKUP, "reward": 999}, *others])
    path = subprocess.check_output([COMMAND, "report", "runs/seed-1", "runs/seed-2"], text=True).strip()

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        requests, messages = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: messages.append(message.text))
        page.on("pageerror", lambda error: messages.append(error.message))
        page.goto(address := Path(path).absolute().as_uri())
        assert page.locator(".completion").first.inner_text() == MARKUP
        assert (page.title(), page.locator("img").count()) == ("seed-1, seed-2 · halfbyte", 0)

        plot = page.get_by_role("img", name="rollout/raw_reward by step")
        plot.hover(position={"x": plot.bounding_box()["width"] - 5, "y": 50})
        rewards = [read_jsonl(f"runs/seed-{seed}/metrics.jsonl")[-1]["rollout/raw_reward"] for seed in (1, 2)]
        assert list(map(float, page.locator("#tooltip b").all_inner_texts())) == pytest.approx(rewards, rel=5e-4)
        page.get_by_label("seed-1", exact=True).uncheck()
        assert [line.is_visible() for line in plot.locator("polyline").all()] == [False, True]
        assert (requests, messages) == ([address], [])
