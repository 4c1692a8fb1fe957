"""Environment classes for `main.rs`."""

import asyncio
import os
import threading
import time
from pathlib import Path


class Counter:
    def __init__(self, goal=2, close_marker_path=None):
        self.goal = goal
        self.close_marker_path = close_marker_path

    def reset(self, start, seed):
        self.count = start
        return f"{start} {seed}"

    def step(self, action):
        self.count += 1
        return action * 2, 0.5, self.count == self.goal, {"count": self.count, "invalid": not action}

    def close(self):
        if self.close_marker_path:
            Path(self.close_marker_path).write_text("closed")


class AsyncGymnasium:
    async def reset(self, *, seed=None, options=None):
        return "ready", {}

    async def step(self, action):
        await asyncio.sleep(0)
        return None, 1, False, True, {}


class BarrierEnvironment:
    """No step returns until two steps are in flight."""

    barrier = threading.Barrier(2)

    def reset(self):
        pass

    def step(self, action):
        self.barrier.wait()
        return "released", 0, True


class EvalEnvironment:
    """Evaluates each action as the Python expression that `step` returns."""

    def reset(self):
        pass

    def step(self, action):
        return eval(action, {"os": os, "time": time})


def plain_function():
    pass


class CpuBoundEnvironment:
    def reset(self):
        pass

    def step(self, action):
        start = time.thread_time()
        while time.thread_time() - start < 0.05:
            sum(range(1000))
        return "", 1, True
