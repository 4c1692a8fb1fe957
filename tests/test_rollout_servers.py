"""Rollout servers that Ray or the Slurm script starts, and a mock of SGLang."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import threading
import time
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import tomllib
from conftest import COMMAND, ROOT, read_adapter_bytes, read_jsonl, run_server, wait_until
from halfbyte import Error, train

MISMATCH = "train/train_rollout_logprob_abs_diff"


def make_reward():
    """Returns a local function, so that Ray pickles its code instead of its name."""

    def count_letters(completions, letter, **kwargs):
        return [
            chat[0]["content"].count(expected_letter) for chat, expected_letter in zip(completions, letter, strict=True)
        ]

    return count_letters


@pytest.fixture(scope="module")
def cluster():
    import halfbyte.ray
    import ray

    with pytest.MonkeyPatch.context() as patch:
        # Even with the dashboard and the statistics off, that process would ask clouds' metadata services who they are.
        patch.setattr(ray._private.node.Node, "start_api_server", lambda *arguments, **keywords: None)
        ray.init("local", num_cpus=3, num_gpus=2, include_dashboard=False, object_store_memory=80 << 20)
    assert ray.util.get_node_ip_address() == "127.0.0.1"
    yield halfbyte.ray
    ray.shutdown()


def list_processes(title):
    """Returns the processes of this test's cluster whose title starts with `title`."""
    import psutil  # Ray brings it.

    matches = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            matches += [process] * " ".join(process.cmdline()).startswith(f"ray::halfbyte {title}")
    return matches


def test_two_servers_match_a_single_process_even_if_one_is_killed(cluster, project, capfd):
    overrides = {"steps": 8, "rl.max_tokens": 16}
    expected = read_adapter_bytes(train("run.toml", make_reward(), overrides={**overrides, "out": "single"}))
    assert (
        read_adapter_bytes(cluster.train("run.toml", make_reward(), overrides=overrides, gpus=0, servers=2)) == expected
    )
    assert all(row["train/grad_norm"] > 0 and row[MISMATCH] == 0 for row in read_jsonl("out/metrics.jsonl")[1:])
    wait_until(lambda: not list_processes(""))

    def kill_a_server():
        wait_until(Path("killed/rollouts/000003.jsonl").exists)
        [server] = list_processes("server 0")
        # The trainer is then waiting for it when it dies.
        server.suspend()
        time.sleep(1)
        server.kill()

    threading.Thread(target=kill_a_server, daemon=True).start()
    config = tomllib.loads(Path("run.toml").read_text())
    result = cluster.train(config, make_reward(), overrides={**overrides, "out": "killed"}, gpus=0, servers=2)
    assert read_adapter_bytes(result) == expected and "restarting it" in capfd.readouterr().err


def test_ctrl_c_saves_a_run_on_the_cluster(cluster, project):
    def send_interrupt():
        wait_until(Path("out/rollouts/000002.jsonl").exists)
        signal.raise_signal(signal.SIGINT)

    threading.Thread(target=send_interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        cluster.train("run.toml", overrides={"steps": 1000, "rl.max_staleness": 1}, gpus=0, servers=1)
    assert read_adapter_bytes("out/adapter") and not Path("out/published").exists()


def test_failures_on_the_cluster_are_raised(cluster, project, monkeypatch):
    def cancel_if_running(task, cancel=cluster.ray.cancel, **options):
        assert cluster.ray.wait([task], timeout=0)[1], "now and then, Ray aborts a process that cancels an ended task"
        cancel(task, **options)

    monkeypatch.setattr(cluster.ray, "cancel", cancel_if_running)
    with pytest.raises(Error, match=r"trainer, rank 0: this process was launched as rank 0 of 2"):
        cluster.train("run.toml", gpus=2)
    with pytest.raises(Error, match=r"(?s)server 0: .*--quue"):
        cluster.train("run.toml", gpus=0, servers=1, server_options=["--quue", "1"])
    with pytest.raises(Error, match="no free resources for halfbyte trainer"):
        cluster.train("run.toml", gpus=3, timeout=0.1)
    wait_until(lambda: not list_processes(""))


class MockSglang(BaseHTTPRequestHandler):
    """Accepts and returns only what SGLang 1.0 does, and forwards the work to halfbyte. It aborts its third request."""

    SETTINGS = frozenset(["max_new_tokens", "temperature", "top_p", "top_k", "stop_token_ids", "sampling_seed"])

    def forward_request(self, body=None):
        request = urllib.request.Request(self.server.upstream_url + self.path, body and json.dumps(body).encode())
        try:
            return 200, json.load(urllib.request.urlopen(request))
        except urllib.error.HTTPError as error:
            return 400, json.load(error)

    def send_json(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def do_GET(self):
        status, response = self.forward_request()
        self.send_json(
            status, {key: response[key] for key in ("model_path", "weight_version", "data") if key in response}
        )

    def do_POST(self):
        assert self.path in ("/generate", "/load_lora_adapter", "/unload_lora_adapter", "/update_weights_from_disk")
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/load_lora_adapter":
            assert json.loads(Path(body["lora_path"], "adapter_config.json").read_text())["target_parameters"] is None
        for settings in body.get("sampling_params", []):
            assert settings.keys() <= self.SETTINGS and settings["top_k"] == -1 and settings["sampling_seed"] < 1 << 63
        status, response = self.forward_request(body)
        if self.path == "/generate" and status == 200:
            self.server.request_count += 1
            for meta in (sample["meta_info"] for sample in response):
                del meta["checksum"], meta["lora_name"]
                meta["finish_reason"] = {"type": "abort"} if self.server.request_count == 3 else meta["finish_reason"]
                for entry in meta["output_token_logprobs"]:
                    entry[0] -= self.server.logprob_offset
        self.send_json(status, response)

    def log_message(self, *arguments):
        pass


@pytest.mark.parametrize("rank", [4, 0])
def test_another_engine_gets_files_by_path_and_its_samples_are_weighted(project, rank):
    with (
        run_server("--run", "run.toml", "--allowed-folder", project) as url,
        ThreadingHTTPServer(("127.0.0.1", 0), MockSglang) as mock_server,
    ):
        mock_server.upstream_url, mock_server.request_count, mock_server.logprob_offset = url, 0, 0.25
        threading.Thread(target=mock_server.serve_forever, daemon=True).start()
        overrides = {
            "rl.servers": f"127.0.0.1:{mock_server.server_port}",
            "rl.importance_cap": 1.25,
            "lora.rank": rank,
            "data.eval": [],
            "rl.server_timeout": 10,
        }
        train("run.toml", make_reward(), overrides=overrides)
        steps = [row for row in read_jsonl("out/metrics.jsonl") if row["step"] > 0]
        assert [row[MISMATCH] for row in steps] == pytest.approx([0.25] * 3, abs=1e-5)
        assert all(row["train/tis_clipfrac"] == 1 and row["train/pg_clipfrac"] == 0 for row in steps)
        assert sum(row["rollout/retries"] for row in steps) == 4

        mock_server.logprob_offset = 1
        with pytest.raises(Error, match="cannot be running its policy"):
            train("run.toml", make_reward(), overrides={**overrides, "steps": 4})
        mock_server.shutdown()


# A mock of srun: it logs its arguments, and starts one local task.
SRUN = """#!/bin/sh
echo "$@" >> srun.log
while [ "${1#-}" != "$1" ]; do shift; done
exec "$@"
"""


def test_the_slurm_script_starts_servers_and_a_trainer(project):
    tools = project / "tools"
    tools.mkdir()
    for name, source in {"srun": SRUN, "scontrol": "#!/bin/sh\necho 127.0.0.1; echo 127.0.0.1\n"}.items():
        (tools / name).write_text(source)
        (tools / name).chmod(0o755)
    (tools / "halfbyte").symlink_to(COMMAND)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    job = {
        "PATH": f"{tools}:{os.environ['PATH']}",
        "SLURM_JOB_NODELIST": "two",
        "SLURM_GPUS_ON_NODE": "8",
    }
    job |= {"SERVER_HOST": "127.0.0.1", "SERVER_PORT": str(port)}
    arguments = "run.toml", "rl.entropy_coef=0.1", "data.system=Say  $little; *"
    subprocess.run([ROOT / "examples/slurm.sh", *arguments], env=os.environ | job, check=True, timeout=120)
    assert read_adapter_bytes("out/adapter") == read_adapter_bytes(
        train("run.toml", overrides=[*arguments[1:], "out=single"])
    )
    assert read_jsonl("out/metrics.jsonl")[-1]["rollout/version"] == 2
    assert [line.count("--ntasks-per-node=8") for line in Path("srun.log").read_text().splitlines()] == [1, 1]
