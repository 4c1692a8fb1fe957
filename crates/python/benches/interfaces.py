"""Times everything around the engine's forward passes, through each interface, on a small and a large input.

usage: interfaces.py DIRECTORY [PART ...]

It needs the installed package, transformers, curl, and 30 GB in DIRECTORY. The parts are loading, adapters,
data, rewards, environments and reports.
"""

import contextlib
import json
import random
import shutil
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import halfbyte

ROOT = Path(__file__).resolve().parents[3]
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
WORDS = (ROOT / "LICENSE").read_text().split()
USER_CODE = """
def length(completions, **kwargs):
    return [len(str(completion)) for completion in completions]

def length_of_one(data_source, solution_str, ground_truth, extra_info):
    return len(solution_str)

class Endless:
    def reset(self):
        return "clear"

    def step(self, action):
        return "clear", len(action), False
"""


@contextlib.contextmanager
def time_block(label: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    print(f"{label}: {time.perf_counter() - start:.3f} s", flush=True)


def run_command(line: str) -> None:
    result = subprocess.run(["halfbyte", *line.split()], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


def time_command(line: str) -> None:
    with time_block(line):
        run_command(line)


def clear_directory(directory: str) -> str:
    shutil.rmtree(directory, ignore_errors=True)
    return directory


def write_rows(rows: Iterable[Any]) -> None:
    with open("rows.jsonl", "w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def sample_words(count: int) -> str:
    return " ".join(random.choices(WORDS, k=count))


def prepare_inputs() -> None:
    Path("user.py").write_text(USER_CODE)
    Path("run.toml").write_text('model = "tiny"\nout = "out"\nsteps = 1\ndata = { train = "rows.jsonl", chat = true }')
    if not Path("tiny").exists():
        subprocess.run([sys.executable, ROOT / "examples/mario/collapse/small_model.py", "tiny"], check=True)
    run_command(f"quantize {GRANITE} granite")


def time_loading() -> None:
    time_command(f"quantize {GRANITE} {clear_directory('granite')}")
    for model in "tiny", "granite", GRANITE:
        time_command(f"generate --model {model} --prompt clear --max-tokens 1")
        with time_block(f"Engine({model}) and a token"):
            halfbyte.Engine(model).sample(["clear"], max_tokens=1)
        with time_block(f"serve {model} and a token"), run_server(model) as address:
            run_curl(f"{address}/v1/completions", "-d", '{"prompt": "clear", "max_tokens": 1}')


@contextlib.contextmanager
def run_server(model: str) -> Iterator[str]:
    line = ["halfbyte", "serve", "--model", model, "--port", "0", "--allowed-folder", "."]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        try:
            assert process.stdout
            yield process.stdout.readline().strip()
        finally:
            process.kill()


def run_curl(*arguments: str) -> None:
    subprocess.run(["curl", "--silent", "--fail", "--noproxy", "*", *arguments], stdout=subprocess.DEVNULL, check=True)


def time_adapters() -> None:
    write_rows([{"prompt": sample_words(8), "completion": sample_words(8)}])
    for rank in 8, 128:
        engine = halfbyte.Engine("granite", lora={"rank": rank})
        engine.forward_backward([engine.encode(sample_words(64))], "cross-entropy")
        engine.optim_step(lr=1e-3)
        with time_block(f"rank {rank}: Engine.save"):
            adapter = Path(engine.save(clear_directory(f"rank{rank}")))
        with time_block(f"rank {rank}: Engine.load"):
            engine.load(f"rank{rank}")
        del engine
        run = f"train run.toml model=granite lora.rank={rank} sft.batch_size=1 out={clear_directory('out')}"
        time_command(run)
        time_command(f"{run} steps=2")
        for form in "peft", "per-expert", "merged-bf16", "merged-nvfp4":
            force = " --force" * form.startswith("merged")
            time_command(f"export {adapter} {clear_directory('exported')} --format {form}{force}")
        with run_server("granite") as address:
            with time_block(f"rank {rank}: /load_lora_adapter"):
                run_curl(
                    f"{address}/load_lora_adapter", "-d", json.dumps({"lora_name": "a", "lora_path": str(adapter)})
                )
            files = [f"-Ff=@{file}" for file in adapter.iterdir() if file.suffix in (".json", ".safetensors")]
            with time_block(f"rank {rank}: /upload_lora_adapter"):
                run_curl(f"{address}/upload_lora_adapter?lora_name=b", *files)


def time_data() -> None:
    run = "train run.toml --dry-run model=granite"
    for count in 10_000, 1_000_000:
        write_rows({"prompt": sample_words(80), "label": sample_words(80)} for _ in range(count))
        for kind, setting in ("SFT", "sft.batch_size=1"), ("RL", ""):
            with time_block(f"{count} rows, {kind}"):
                run_command(f"{run} {setting}")
    for turn_count, length in (1, 20), (40, 20), (400, 20), (1, 300), (100, 300):
        roles = ["user", "assistant"] * turn_count
        write_rows({"messages": [{"role": role, "content": sample_words(length)} for role in roles]} for _ in range(20))
        with time_block(f"20 chats of {turn_count} turns, {length} words per message"):
            run_command(f"{run} sft.batch_size=1")


def print_reward_time(label: str) -> None:
    step = json.loads(Path("out/metrics.jsonl").read_text().splitlines()[-1])
    print(f"{label}: {step['perf/reward_time']:.3f} s of a rollout's {step['perf/rollout_time']:.3f}", flush=True)


def time_rewards() -> None:
    write_rows({"prompt": "clear", "label": "run"} for _ in range(4096))
    functions: dict[str, Any] = {}
    exec(USER_CODE, functions)  # noqa: S102
    for prompts in 16, 4096:
        for reward in "exact-match", "user.py:length", "user.py:length_of_one", functions["length"]:
            overrides = {"rl.prompts": prompts, "rl.max_tokens": 2, "out": clear_directory("out")}
            halfbyte.train("run.toml", reward=reward, overrides=overrides)
            print_reward_time(f"{prompts * 16} samples, {getattr(reward, '__name__', reward)}")


def time_environments() -> None:
    for games in 200, 20_000:
        time_command(f"play --episodes {games}")
    write_rows({"level": level} for level in range(256))
    for prompts in 4, 256:
        for env in "nibble", "user.py:Endless":
            settings = f"rl.prompts={prompts} rl.max_tokens=1 rl.env.use={env} rl.env.max_turns=16 rl.env.history=0"
            run_command(f"train run.toml out={clear_directory('out')} {settings}")
            print_reward_time(f"{prompts * 16} episodes of 16 turns, {env}")


def time_reports() -> None:
    write_rows([{"prompt": "clear", "label": "run"}])
    for steps in 100, 10_000:
        settings = f"steps={steps} rl.prompts=1 rl.samples=4 rl.max_tokens=2 rl.reward=user.py:length"
        time_command(f"train run.toml out={clear_directory('out')} {settings}")
        time_command("report out")


if __name__ == "__main__":
    random.seed(0)
    Path(sys.argv[1]).mkdir(exist_ok=True)
    with contextlib.chdir(sys.argv[1]):
        prepare_inputs()
        for part in time_loading, time_adapters, time_data, time_rewards, time_environments, time_reports:
            if part.__name__.removeprefix("time_") in sys.argv[2:] or not sys.argv[2:]:
                part()
