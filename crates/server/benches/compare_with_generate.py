"""Compares the time of `halfbyte serve` and `halfbyte generate` on the same workload, excluding model loading.

usage: compare_with_generate.py HALFBYTE MODEL REQUESTSxPROMPTxTOKENS ...
"""

import asyncio
import json
import random
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

REPEAT_COUNT = 3


def measure_min_seconds(function: Callable[[], Any]) -> float:
    durations = []
    for _ in range(REPEAT_COUNT):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return min(durations)


def run_generate(executable: str, model: str, prompts: list[list[int]], max_tokens: int) -> None:
    rows = "".join(json.dumps({"input_ids": prompt}) + "\n" for prompt in prompts)
    arguments = ["--model", model, "--input", "/dev/stdin", "--max-tokens", str(max_tokens), "--temperature", "0"]
    subprocess.run([executable, "generate", *arguments], input=rows, text=True, capture_output=True, check=True)


async def send_request(port: int, path: str, body: dict[str, Any]) -> None:
    """Posts `body` with a minimal HTTP client, which leaves the CPU to the server."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    text = json.dumps(body)
    writer.write(f"POST {path} HTTP/1.1\r\nConnection: close\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode())
    response = await reader.read()
    assert response.startswith(b"HTTP/1.1 200"), response
    writer.close()


def run_clients(port: int, create_prompts: Callable[[], list[list[int]]], max_tokens: int, is_streaming: bool) -> None:
    async def send_concurrently() -> None:
        options = {"max_tokens": max_tokens, "temperature": 0, "logprobs": 0, "stream": is_streaming}
        bodies = [{**options, "prompt": prompt} for prompt in create_prompts()]
        await asyncio.gather(*(send_request(port, "/v1/completions", body) for body in bodies))

    asyncio.run(send_concurrently())


def sample_prompts(prompt_count: int, prompt_length: int) -> list[list[int]]:
    """Returns different prompts on each call, so that the server gets no prefix cache hits."""
    return [random.choices(range(20, 99), k=prompt_length) for _ in range(prompt_count)]


def measure_workload(executable: str, model: str, port: int, workload: str, loading_seconds: float) -> str:
    prompt_count, prompt_length, max_tokens = map(int, workload.split("x"))
    create_prompts = partial(sample_prompts, prompt_count, prompt_length)
    generate_seconds = measure_min_seconds(partial(run_generate, executable, model, create_prompts(), max_tokens))
    serve_seconds = measure_min_seconds(partial(run_clients, port, create_prompts, max_tokens, is_streaming=False))
    streaming_seconds = measure_min_seconds(partial(run_clients, port, create_prompts, max_tokens, is_streaming=True))
    return (
        f"{workload}: generate {generate_seconds - loading_seconds:.3f} s, serve {serve_seconds:.3f} s, "
        f"streaming {streaming_seconds:.3f} s"
    )


def main(executable: str, model: str, *workloads: str) -> None:
    random.seed(0)
    loading_seconds = measure_min_seconds(lambda: run_generate(executable, model, [[20]], 1))
    with subprocess.Popen([executable, "serve", "--model", model, "--port", "0"], stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout
            port = int(server.stdout.readline().rpartition(b":")[2])
            for workload in workloads:
                print(measure_workload(executable, model, port, workload, loading_seconds), flush=True)
        finally:
            server.kill()


if __name__ == "__main__":
    main(*sys.argv[1:])
