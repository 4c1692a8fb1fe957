"""`halfbyte.Engine`."""

import math
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
import pytest
from halfbyte import Engine, Error, FileError, InvalidInputError, Slopes, Tokens

WEIGHTS = "adapter_model.safetensors"


@pytest.fixture
def engine(small_moe):
    return Engine(small_moe, lora={"rank": 4}, device="cpu", chat=True)


def train_step(engine):
    [group] = engine.sample(["Hello"], samples=4, max_tokens=5)
    engine.forward_backward(group, loss_gradient=lambda index, _: index - 1.5)
    engine.optim_step(lr=1e-2)
    return group


def test_samples_and_scores_are_those_of_the_command(engine, halfbyte, small_moe, tmp_path):
    train_step(engine)
    rows = [{"prompt": "Hello"}, {"messages": [{"role": "user", "content": "Hi"}]}, {"input_ids": [5, 6]}]
    options = ["--model", small_moe, "--adapter", engine.save(tmp_path), "--chat", "--temperature", 0.7]
    printed = halfbyte("generate", *options, "--samples", 2, "--max-tokens", 5, "--seed", 3, rows=rows)
    prompts = ["Hello", rows[1]["messages"], numpy.array([5, 6])]
    groups = engine.sample(prompts, samples=2, max_tokens=5, temperature=0.7, seed=3)
    samples = [sample for group in groups for sample in group]
    for sample, row, scores in zip(samples, printed, engine.score(samples, temperature=0.7), strict=True):
        assert (sample.input_ids, sample.output_ids, sample.text) == (row["input_ids"], row["output_ids"], row["text"])
        assert sample.logprobs == scores.logprobs == numpy.float32(row["logprobs"]).tolist()
    assert engine.decode(engine.encode("Hello")).endswith("Hello<|im_end|>\n<|im_start|>assistant\n")


def test_mask_selects_scores_and_gradients_move_them(engine):
    ids = list(range(100, 106))
    masked = Tokens(ids, [0, 0, 1, 0, 1, 0])
    unmasked, before = engine.score([ids, masked])
    assert before.logprobs == unmasked.logprobs[1::2]
    assert engine.forward_backward([masked], loss_gradient=lambda *_: numpy.array([-1, 1])) == [before]
    assert engine.optim_step(lr=1e-3) > 0
    [after] = engine.score([masked])
    assert after.logprobs[0] > before.logprobs[0] and after.logprobs[1] < before.logprobs[1]

    engine.forward_backward([masked], loss_gradient=lambda *_: Slopes(0, entropies=1))
    engine.optim_step(lr=1e-2, betas=(0, 0))
    assert sum(engine.score([masked])[0].entropies) < sum(after.entropies)


def test_loading_a_checkpoint_continues_to_the_same_bytes(engine, small_moe, tmp_path):
    assert engine.sample(["Hello"], max_tokens=5) != engine.sample(["Hello"], max_tokens=5)
    train_step(engine)
    (tmp_path / "notes.txt").write_text("mine")
    engine.save(tmp_path)
    other = Engine(small_moe, device="cpu", chat=True)
    other.load(tmp_path)
    assert train_step(other) == train_step(engine) and other.updates == 2
    assert (engine.save(tmp_path) / WEIGHTS).read_bytes() == (other.save(tmp_path / "other") / WEIGHTS).read_bytes()
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_save_is_loaded_only_onto_its_own_number_formats(small_moe, tmp_path):
    adapter = Engine(small_moe, lora={}, device="cpu", experts="bf16").save(tmp_path)
    with pytest.raises(Error, match="other number formats"):
        Engine(small_moe, device="cpu").load(tmp_path)
    Engine(small_moe, adapter=adapter, device="cpu").load(tmp_path)


def test_ctrl_c_leaves_no_mix_of_two_saves(engine, tmp_path, monkeypatch):
    def read_files(directory):
        return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}

    def replace_then_interrupt(path, target, replace=Path.replace):
        monkeypatch.undo()
        replace(path, target)
        time.sleep(0.1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.1)

    engine.save(tmp_path / "twice")
    train_step(engine)
    engine.save(tmp_path / "once")
    monkeypatch.setattr(Path, "replace", replace_then_interrupt)
    with pytest.raises(KeyboardInterrupt):
        engine.save(tmp_path / "twice")
    assert read_files(tmp_path / "twice") == read_files(tmp_path / "once")


@pytest.mark.parametrize("moved_count", range(6))
def test_load_completes_a_save_that_was_killed(engine, small_moe, tmp_path, monkeypatch, moved_count):
    def replace_until_killed(path, target, replace=Path.replace):
        if len(moved_paths) == moved_count:
            raise SystemExit
        moved_paths.append(replace(path, target))

    moved_paths = []
    engine.save(tmp_path)
    group = train_step(engine)
    monkeypatch.setattr(Path, "replace", replace_until_killed)
    with pytest.raises(SystemExit):
        engine.save(tmp_path)
    monkeypatch.undo()
    assert {path for path in tmp_path.rglob("*.*") if ".pending" not in path.parts} == set(moved_paths)
    restored = Engine(small_moe, device="cpu", chat=True)
    restored.load(tmp_path)
    assert restored.score(group) == engine.score(group) and restored.updates == 1


@pytest.mark.parametrize(
    ("failure", "raised", "message"),
    [
        (lambda _: 1 / 0, ZeroDivisionError, "division"),
        (lambda _: math.nan, Error, "sequence 1: .* not finite"),
        (lambda _: [1, 2, 3], Error, "sequence 1: .* 3 gradients for 2 tokens"),
        (lambda engine: engine.score([[1, 2]]), Error, "within its own loss"),
    ],
)
def test_a_loss_that_fails_leaves_no_gradient(small_moe, failure, raised, message):
    engine = Engine(small_moe, lora={}, device="cpu", micro_batch_tokens=2)
    with pytest.raises(raised, match=message):
        engine.forward_backward(
            [[1, 2, 3], [4, 5, 6]], loss_gradient=lambda index, _: failure(engine) if index else 1.0
        )
    assert engine.optim_step(lr=1e-3) == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda engine: engine.sample([[1], [10**6]]), "prompt 1: token id 1000000"),
        (lambda engine: engine.sample(["a"], samples=0), "`samples`"),
        (lambda engine: engine.sample(["a"], max_tokens=-1), "max_tokens"),
        (lambda engine: engine.sample(["a"], top_p=2), "top_p"),
        (lambda engine: engine.sample("a"), "a list of prompts"),
        (lambda engine: engine.score([[1, 2], []]), "sequence 1: there are no tokens"),
        (lambda engine: engine.score(["text"]), "sequence 0 is not"),
        (lambda engine: engine.score([Tokens([1, 2], [1, 1])]), "0 for the first"),
        (
            lambda engine: engine.forward_backward([Tokens([1, 2], [0, 0])], loss_gradient=lambda *_: 1),
            "no tokens to train on",
        ),
        (lambda engine: engine.optim_step(lr=-1), "lr is -1.0; it must be"),
        (lambda engine: engine.load("absent"), "absent"),
    ],
)
def test_invalid_argument_is_named(engine, call, message):
    with pytest.raises((Error, TypeError), match=message):
        call(engine)


def test_the_exception_follows_from_the_error_kind(engine):
    with pytest.raises(InvalidInputError, match="top_p"):
        engine.sample(["a"], top_p=2)
    with pytest.raises(FileError, match="absent"):
        engine.load("absent")


def test_ctrl_c_ends_sampling_while_other_threads_run(engine):
    def send_interrupt():
        # Each round needs the GIL.
        for _ in range(20):
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=send_interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        # It would take hours.
        engine.sample(["Hello"], samples=10_000, max_tokens=8000, stop_tokens=[])
    assert len(train_step(engine)) == 4


def test_concurrent_calls_are_serialized(engine):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: engine.sample(["Hello"], max_tokens=8, seed=1), range(8)))
    assert all(result == results[0] for result in results)


def test_it_needs_no_other_package(small_moe):
    script = f"""
import sys
before = set(sys.modules)
import halfbyte
halfbyte.Engine({str(small_moe)!r}, device="cpu").sample(["Hello"], max_tokens=2)
print({{name.split(".")[0] for name in sys.modules.keys() - before}} - sys.stdlib_module_names)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "{'halfbyte'}\n"


def test_all_weights_train_and_are_saved_as_a_model(small_moe, tmp_path):
    settings = {"lora": {"rank": 0}, "activations": "nvfp4", "keep_first": 1, "backward": "high-precision"}
    engine, resumed = (Engine(small_moe, device="cpu", **settings) for _ in range(2))
    [group] = engine.sample(["Count"], samples=2, max_tokens=4)
    scores = engine.forward_backward(group, loss_gradient=lambda index, scores: -1.0)
    assert [score.logprobs for score in scores] == [sample.logprobs for sample in group]
    engine.optim_step(lr=1e-3)
    trained = engine.score(group)
    assert all(sum(after.logprobs) > sum(before.logprobs) + 1 for before, after in zip(scores, trained, strict=True))

    assert Engine(engine.save(tmp_path), device="cpu").score(group) == trained
    resumed.load(tmp_path)
    assert resumed.score(group) == trained and resumed.updates == 1
    with pytest.raises(Error, match="another kind of engine"):
        Engine(small_moe, lora={"rank": 2}, device="cpu").save(tmp_path)
    (tmp_path / "optimizer.json").unlink()
    with pytest.raises(Error, match="would be overwritten"):
        engine.save(tmp_path)


MEMORY_SCRIPT = """
import resource, sys, halfbyte

def get_resident_bytes():
    return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()

def use_engine():
    halfbyte.Engine(sys.argv[1], lora={"rank": 0}, device="cpu").forward_backward([[1] * 500], loss_gradient=lambda *_: -1.0)

def run_training():
    halfbyte.train("run.toml", reward="exact-match", overrides={"lora.rank": 0, "steps": 1})

before = get_resident_bytes()
globals()[sys.argv[2]]()
peak = next(int(line.split()[1]) * 1024 for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(get_resident_bytes() - before, peak - before)
"""


@pytest.mark.parametrize("work", ["use_engine", "run_training"])
def test_memory_goes_back_to_the_system_afterwards(project, small_moe, work):
    printed = subprocess.check_output([sys.executable, "-c", MEMORY_SCRIPT, small_moe, work], text=True)
    retained, peak = map(int, printed.split()[-2:])
    assert retained < peak / 3
