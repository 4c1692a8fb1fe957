"""The tests use the installed package and its command, so `pip install .` comes first.

`HALFBYTE_BIN` names another build of the command.
"""

import contextlib
import json
import os
import signal
import subprocess
import sysconfig
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
COMMAND = os.environ.get("HALFBYTE_BIN") or Path(sysconfig.get_path("scripts")) / "halfbyte"

# Without these, Ray listens on the machine's external address and reports usage statistics.
os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
# Servers of the tests are reached directly, whatever proxy the machine has.
os.environ["no_proxy"] = ",".join(filter(None, [os.environ.get("no_proxy"), "127.0.0.1"]))

RUN_FILE = """
model = "{model}"
out = "out"
steps = 3
device = "cpu"
lora.rank = 4
optim.lr = 3e-3
data = {{ train = "data.jsonl", eval = "data.jsonl", system = "Be brief." }}
rl = {{ prompts = 2, samples = 4, max_tokens = 6 }}
"""


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def write_jsonl(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextlib.contextmanager
def run_server(*arguments):
    """Runs a server on the CPU, and yields its URL."""
    command = [COMMAND, "serve", "--port", "0", "--device", "cpu", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.kill()


def read_adapter_bytes(adapter):
    return (Path(adapter) / "adapter_model.safetensors").read_bytes()


@pytest.fixture
def halfbyte(tmp_path):
    """Calls a subcommand on the CPU. With `rows` as its input, its output is parsed as JSON lines."""

    def run_command(*arguments, rows=None):
        command = [COMMAND, *map(str, arguments)]
        if arguments[0] != "export":
            command += ["--device", "cpu"]
        if rows is not None:
            write_jsonl(tmp_path / "rows.jsonl", rows)
            command += ["--input", tmp_path / "rows.jsonl"]
        output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, cwd=ROOT).stdout
        return output if rows is None else [json.loads(line) for line in output.splitlines()]

    return run_command


@pytest.fixture(scope="session")
def small_moe(tmp_path_factory):
    """A model directory with random weights, a real tokenizer and chat template."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    directory = tmp_path_factory.mktemp("model")
    sizes = {"vocab_size": 49152, "hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = AutoConfig.for_model("granitemoe", **sizes, **heads, num_local_experts=4, max_position_embeddings=8192)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(directory)
    AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(directory)
    return directory


@pytest.fixture
def project(small_moe, tmp_path, monkeypatch):
    """A working directory with `run.toml` and its data."""
    monkeypatch.chdir(tmp_path)
    write_jsonl("data.jsonl", [{"prompt": f"Count to {n}.", "label": str(n), "letter": "aeio"[n]} for n in range(4)])
    Path("run.toml").write_text(RUN_FILE.format(model=small_moe))
    return tmp_path


@pytest.fixture(scope="session", autouse=True)
def default_sigint_handler():
    """A shell starts background jobs with SIGINT ignored, and the tests that send it would then never end."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
