"""The README's first command and the Python example, on the real model."""

import json
import re
import subprocess
import sys

from conftest import ROOT


def test_the_quick_start_learns_with_zero_mismatch(halfbyte, tmp_path):
    halfbyte("train", "examples/quickstart.toml", f"out={tmp_path}")
    first, *steps = (json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert steps[-1]["eval/reward"] > max(0.8, first["eval/reward"] + 0.25)
    assert all(step["train/train_rollout_logprob_abs_diff"] == 0 for step in steps)


def test_the_custom_loop_is_short_and_learns(tmp_path):
    example = ROOT / "examples/custom_loop.py"
    assert len(example.read_text().splitlines()) < 60
    output = subprocess.check_output([sys.executable, example], cwd=tmp_path, text=True)
    before, after = map(float, re.findall(r"held-out reward \w+: (.*)", output))
    assert after > max(0.8, before + 0.25)
