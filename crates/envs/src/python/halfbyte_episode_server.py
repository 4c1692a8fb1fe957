"""Runs instances of an environment class. `environment/python_class.rs` defines the messages."""

from __future__ import annotations

import asyncio
import copy
import inspect
import json
import os
import queue
import threading
from collections.abc import Awaitable, Mapping
from typing import Any

from halfbyte_reward_caller import (
    JsonObject,
    KeywordParameters,
    ReplySender,
    UsageError,
    convert_to_json,
    encode_reply,
    exit_forked_children,
    format_exception,
)

STEP_RESULT_FORMATS = "(observation, reward, done), (observation, reward, done, info) or Gymnasium's five values"


def build_step_output(observation: Any, reward: Any = 0, done: Any = False, info: Any = None) -> JsonObject:
    if observation is not None and not isinstance(observation, str):
        raise UsageError(f"the observation must be a string or None, not {type(observation).__name__}")
    if not isinstance(convert_to_json(reward), (int, float)):
        raise UsageError(f"the reward must be a finite number, not {reward!r}")
    if convert_to_json(done) not in (True, False):
        raise UsageError(f"`done` must be True or False, not {done!r}")
    if info is not None and not isinstance(info, Mapping):
        raise UsageError(f"`info` must be a dict, not {type(info).__name__}")
    info = convert_to_json(info or {})
    is_invalid = bool(info.pop("invalid", False))
    return {
        "observation": observation or "",
        "reward": float(reward),
        "is_done": bool(done),
        "is_invalid": is_invalid,
        "info": info,
    }


def parse_step_result(result: Any) -> JsonObject:
    if not isinstance(result, (tuple, list)) or not 3 <= len(result) <= 5:
        raise UsageError(f"the method must return {STEP_RESULT_FORMATS}, not {result!r:.200}")
    if len(result) == 5:
        observation, reward, terminated, truncated, info = result
        return build_step_output(observation, reward, terminated or truncated, info)
    return build_step_output(*result)


class EpisodeServer:
    """Handles the requests for one environment class. Each episode has its own instance and thread."""

    def __init__(self, environment_class: Any, kwargs: JsonObject | None) -> None:
        self.environment_class = environment_class
        self.kwargs = kwargs or {}
        for method in "reset", "step":
            if not callable(getattr(environment_class, method, None)):
                raise UsageError(f"an environment must be a class with `reset` and `step`, but `{method}` is missing")
        try:
            inspect.signature(environment_class).bind(**self.kwargs)
        except TypeError as error:
            raise UsageError(f"`kwargs` does not match the constructor of the class: {error}") from None
        reset_parameters = list(inspect.signature(environment_class.reset).parameters.values())
        # The first parameter is `self`.
        self.reset_parameters = KeywordParameters(reset_parameters[1:])
        self.request_queues: dict[int, queue.SimpleQueue[JsonObject]] = {}
        # All episodes share one event loop, because a module's cached clients are bound to the loop that created them.
        self.loop = asyncio.new_event_loop()
        threading.Thread(target=self.loop.run_forever, daemon=True).start()

    def encode_ready_reply(self) -> bytes:
        class_info = {"required_columns": self.reset_parameters.required_names, "process_id": os.getpid()}
        return encode_reply({"ready": class_info})

    def handle_request(self, line: bytes, send_reply: ReplySender) -> None:
        """Enqueues one request for the thread of its episode, which `reset` starts."""
        request = json.loads(line)
        episode_id = request["episode_id"]
        if request["method"] == "reset":
            self.request_queues[episode_id] = queue.SimpleQueue()
            threading.Thread(target=self.run_episode, args=(episode_id, send_reply), daemon=True).start()
        self.request_queues[episode_id].put(request)

    def run_episode(self, episode_id: int, send_reply: ReplySender) -> None:
        instance = None
        method = None
        while method != "close":
            request = self.request_queues[episode_id].get()
            method = request["method"]
            try:
                with exit_forked_children():
                    if method == "reset":
                        instance = self.environment_class(**copy.deepcopy(self.kwargs))
                    result = {"returned": self.call_method(instance, method, request["argument"])}
            except BaseException as error:
                result = {"raised": {"message": format_exception(error)}}
            send_reply(encode_reply({"episode_id": episode_id, "result": result}))
        del self.request_queues[episode_id]

    def call_method(self, instance: Any, method: str, argument: Any) -> JsonObject:
        if method == "step":
            return parse_step_result(self.resolve_awaitable(instance.step(argument)))
        if method == "reset":
            result = self.resolve_awaitable(instance.reset(**self.reset_parameters.filter_arguments(argument)))
            # Gymnasium's `reset` returns (observation, info).
            return build_step_output(result[0] if isinstance(result, tuple) and len(result) == 2 else result)
        if hasattr(instance, "close"):
            self.resolve_awaitable(instance.close())
        return build_step_output(None)

    def resolve_awaitable(self, value: Any) -> Any:
        """Awaits `value` on the shared event loop if it is awaitable, and returns it unchanged otherwise."""

        async def await_value(awaitable: Awaitable[Any]) -> Any:
            try:
                with exit_forked_children():
                    return await awaitable
            except SystemExit as error:
                # This exception would stop the event loop of all episodes.
                raise UsageError(format_exception(error)) from None

        if inspect.isawaitable(value):
            return asyncio.run_coroutine_threadsafe(await_value(value), self.loop).result()
        return value
