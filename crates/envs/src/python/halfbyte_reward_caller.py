"""Calls a reward function as TRL, verl or Miles would. `reward/python_request.rs` defines the messages."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import enum
import inspect
import json
import math
import numbers
import os
import sys
import traceback
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

JsonObject = dict[str, Any]
ReplySender = Callable[[bytes], object]

MILES_TYPE_MODULES = ("miles.utils.types", "slime.utils.types")
INTERNAL_FILENAME_PREFIXES = ("<halfbyte>", "<frozen ", contextlib.__file__)
TRL_PARAMETERS = {"prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric"}
MAX_JSON_DEPTH = 32
# verl counts the prompt and the completion as one turn each.
VERL_TURN_COUNT = 2


class UsageError(Exception):
    """An error in how the user's code is defined or configured. It is reported without a traceback."""


class Sample(SimpleNamespace):
    """A substitute for the `Sample` class of Miles."""

    class Status(enum.Enum):
        PENDING = "pending"
        COMPLETED = "completed"
        TRUNCATED = "truncated"
        ABORTED = "aborted"
        FAILED = "failed"

    reward = None
    loss_mask = None

    @property
    def effective_response_length(self) -> Any:
        return self.response_length


class MilesArguments(SimpleNamespace):
    """A substitute for the parsed command line of Miles."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"`args` has no `{name}`; set it in the reward's `kwargs`")


class KeywordParameters:
    """The keyword arguments that a function accepts."""

    def __init__(self, parameters: Iterable[inspect.Parameter]) -> None:
        self.names: list[str] = []
        self.required_names: list[str] = []
        self.has_var_keyword = False
        for parameter in parameters:
            if parameter.kind == parameter.VAR_KEYWORD:
                self.has_var_keyword = True
            elif parameter.kind != parameter.VAR_POSITIONAL:
                self.names.append(parameter.name)
                if parameter.default is parameter.empty:
                    self.required_names.append(parameter.name)

    def filter_arguments(self, arguments: JsonObject) -> JsonObject:
        return {name: value for name, value in arguments.items() if self.has_var_keyword or name in self.names}


@contextlib.contextmanager
def exit_forked_children() -> Iterator[None]:
    """Ends each process that the enclosed user code forks when it leaves the block, so that it never sends a reply."""
    process_id = os.getpid()
    exit_status = 0
    try:
        yield
    except BaseException as error:
        exit_status = 1
        if isinstance(error, SystemExit) and isinstance(error.code, int | None):
            exit_status = error.code or 0
        raise
    finally:
        if os.getpid() != process_id:
            os._exit(exit_status)


def format_exception(error: BaseException) -> str:
    """Formats `error` on one line, with the innermost frame in the user's file and the innermost frame overall."""
    if isinstance(error, UsageError):
        return str(error)
    all_frames = traceback.extract_tb(error.__traceback__)
    frames = [frame for frame in all_frames if not frame.filename.startswith(INTERNAL_FILENAME_PREFIXES)]
    user_frames = [frame for frame in frames if frame.filename == frames[0].filename]
    locations = dict.fromkeys(f"{frame.filename}, line {frame.lineno}" for frame in user_frames[-1:] + frames[-1:])
    location_text = f" at {' and, in a nested call, at '.join(locations)}" if locations else ""
    return f"the Python code raised {type(error).__name__}{location_text}: {error}".removesuffix(": ")


def convert_to_json(value: Any, depth: int = 0) -> Any:
    """Converts `value` to JSON types. NaN and infinities become strings, which are rejected as rewards."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if value is None or isinstance(value, (bool, str)):
        return value
    if isinstance(value, numbers.Number) and not isinstance(value, complex):
        number = float(value)  # type: ignore[arg-type]
        if not math.isfinite(number):
            return "NaN" if math.isnan(number) else str(number)
        return value if isinstance(value, int) else number
    if depth < MAX_JSON_DEPTH and isinstance(value, Mapping):
        return {str(key): convert_to_json(entry, depth + 1) for key, entry in value.items()}
    if depth < MAX_JSON_DEPTH and isinstance(value, (list, tuple)):
        return [convert_to_json(entry, depth + 1) for entry in value]
    return repr(value)


def encode_reply(reply: JsonObject) -> bytes:
    return json.dumps(reply, ensure_ascii=False).encode(errors="replace")


def infer_signature(parameters: KeywordParameters) -> str:
    names = parameters.names
    if "solution_strs" in names:
        return "verl-batch"
    if "solution_str" in names:
        return "verl"
    if TRL_PARAMETERS.intersection(names):
        return "trl"
    if len(names) >= 2 and (names[1] in ("sample", "samples") or names[0] == "args"):
        return "miles-group" if names[1].endswith("s") else "miles"
    if parameters.has_var_keyword:
        return "trl"
    raise UsageError(
        f"the parameters ({', '.join(names)}) match no supported signature: TRL (completions, **kwargs), verl "
        "(data_source, solution_str, ground_truth, extra_info) or Miles (args, sample)"
    )


class RewardCaller:
    """Handles the requests for one reward function."""

    def __init__(self, function: Callable[..., Any], signature: str | None, kwargs: JsonObject | None) -> None:
        self.function = function
        self.kwargs = kwargs or {}
        self.parameters = KeywordParameters(inspect.signature(function).parameters.values())
        self.signature = signature or infer_signature(self.parameters)
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        # All calls share one event loop, because a function's cached clients are bound to the loop that created them.
        self.loop: asyncio.AbstractEventLoop | None = None
        self.last_error: BaseException | None = None
        unknown_names = self.kwargs.keys() - self.parameters.names
        if unknown_names and not self.parameters.has_var_keyword and not self.signature.startswith("miles"):
            raise UsageError(f"`kwargs` has `{min(unknown_names)}`, which is not a parameter of the function")

    def encode_ready_reply(self) -> bytes:
        required_columns = []
        if self.signature == "trl":
            provided_names = {*TRL_PARAMETERS, *self.kwargs}
            required_columns = [name for name in self.parameters.required_names if name not in provided_names]
        function_info = {"signature": self.signature, "is_async": self.is_async, "required_columns": required_columns}
        return encode_reply({"ready": function_info})

    def handle_request(self, line: str | bytes, send_reply: ReplySender) -> None:
        """Executes the calls of one request, and sends one reply per call."""
        request = json.loads(line)
        calls = [RewardCall(self, request, call_index, send_reply) for call_index in range(len(request["calls"]))]
        # A synchronous function is called outside the event loop, so that it can run a loop of its own.
        pending_calls = calls if self.is_async else [call for call in calls if not call.run_synchronously()]
        if pending_calls:
            loop = self.loop = self.loop or asyncio.new_event_loop()
            tasks = [loop.create_task(call.run_asynchronously()) for call in pending_calls]
            all_tasks = asyncio.gather(*tasks, return_exceptions=True)
            try:
                loop.run_until_complete(all_tasks)
            finally:
                if all_tasks.cancel():
                    with contextlib.suppress(asyncio.CancelledError):
                        loop.run_until_complete(all_tasks)

    def call_with_keywords(self, arguments: JsonObject) -> Any:
        return self.function(**{**self.parameters.filter_arguments(arguments), **self.kwargs})


class RewardCall:
    """One call of the reward function, on samples of one example."""

    def __init__(self, caller: RewardCaller, request: JsonObject, call_index: int, send_reply: ReplySender) -> None:
        self.caller = caller
        self.request = request
        self.call_index = call_index
        self.send_reply = send_reply
        self.inputs = request["calls"][call_index]
        self.sample_count = len(self.inputs["completions"])
        self.pending_result: Awaitable[Any] | None = None
        self.extras: list[JsonObject] = [{} for _ in range(self.sample_count)]

    def run_synchronously(self) -> bool:
        """Returns whether a reply was sent. A synchronous wrapper of an async function leaves a result to await."""
        try:
            with exit_forked_children():
                result = self.call_function()
                if inspect.isawaitable(result):
                    self.pending_result = result
                    return False
                reply = self.encode_result(result)
            self.send_reply(reply)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            self.send_error(error)
        return True

    async def run_asynchronously(self) -> None:
        try:
            with exit_forked_children():
                reply = self.encode_result(await (self.pending_result or self.call_function()))
            self.send_reply(reply)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            self.send_error(error)

    def encode_result(self, result: Any) -> bytes:
        result = list(result) if isinstance(result, Iterator) else result
        values = convert_to_json(result)
        if self.caller.signature in ("verl", "miles"):
            values = [values]
        if not isinstance(values, list):
            type_name = type(result).__name__
            raise UsageError(f"the function returned a {type_name}, not a list with one reward per completion")
        if len(values) != self.sample_count:
            raise UsageError(f"the function returned {len(values)} rewards for {self.sample_count} completions")
        returned = {"call_index": self.call_index, "values": values, "extras": convert_to_json(self.extras)}
        return encode_reply({"returned": returned})

    def send_error(self, error: BaseException) -> None:
        if not isinstance(error, asyncio.CancelledError):
            self.caller.last_error = error
        self.send_reply(encode_reply({"raised": {"call_index": self.call_index, "message": format_exception(error)}}))

    def call_function(self) -> Any:
        framework = self.caller.signature.split("-")[0]
        return {"trl": self.call_as_trl, "verl": self.call_as_verl, "miles": self.call_as_miles}[framework]()

    def copy_for_each_sample(self, value: Any) -> list[Any]:
        """Returns independent copies, so that a function that modifies one sample's value affects no other sample."""
        if not isinstance(value, (list, dict)):
            return [value] * self.sample_count
        return [value, *(copy.deepcopy(value) for _ in range(self.sample_count - 1))]

    def call_as_trl(self) -> Any:
        inputs = self.inputs
        columns = {"label": inputs["label"], **inputs["columns"]}
        completions = inputs["completions"]
        if isinstance(inputs["prompt"], list):
            completions = [[{"role": "assistant", "content": text}] for text in completions]
        return self.caller.call_with_keywords(
            {
                **{name: self.copy_for_each_sample(columns.get(name)) for name in self.request["column_names"]},
                "prompts": self.copy_for_each_sample(inputs["prompt"]),
                "completions": completions,
                "completion_ids": inputs["completion_ids"],
                "trainer_state": SimpleNamespace(**self.request["trainer_state"]),
                "log_extra": self.log_extra,
                "log_metric": self.log_metric,
            }
        )

    def log_extra(self, column: str, values: list[Any]) -> None:
        if len(values) != self.sample_count:
            raise ValueError(f"log_extra received {len(values)} values for {self.sample_count} completions")
        for index, value in enumerate(values):
            self.extras[index][column] = value

    def log_metric(self, name: str, value: float) -> None:
        self.log_extra(name, [value] * self.sample_count)

    def call_as_verl(self) -> Any:
        inputs = self.inputs
        extra_info = inputs["extra_info"]
        if isinstance(extra_info, dict):
            extra_info = {"num_turns": VERL_TURN_COUNT, "rollout_reward_scores": {}, **extra_info}
        lists_by_parameter = {
            "data_source": [inputs["data_source"]] * self.sample_count,
            "solution_str": inputs["completions"],
            "ground_truth": self.copy_for_each_sample(inputs["label"]),
            "extra_info": self.copy_for_each_sample(extra_info),
        }
        if self.caller.signature == "verl":
            return self.caller.call_with_keywords({name: values[0] for name, values in lists_by_parameter.items()})
        return self.caller.call_with_keywords({name + "s": values for name, values in lists_by_parameter.items()})

    def call_as_miles(self) -> Any:
        inputs = self.inputs
        # A function that imports the `Sample` class of Miles receives instances of that class.
        sample_class = next((sys.modules[name].Sample for name in MILES_TYPE_MODULES if name in sys.modules), Sample)
        status = sample_class.Status
        labels = self.copy_for_each_sample(inputs["label"])
        metadata = self.copy_for_each_sample(inputs["metadata"])
        samples = [
            sample_class(
                prompt=inputs["prompt_fields"]["prompt"],
                response=inputs["completions"][index],
                label=labels[index],
                metadata=metadata[index],
                tokens=inputs["prompt_ids"] + completion_ids,
                response_length=len(completion_ids),
                status=status.TRUNCATED if inputs["is_truncated"][index] else status.COMPLETED,
                index=inputs["sample_indices"][index],
                group_index=inputs["group_index"],
            )
            for index, completion_ids in enumerate(inputs["completion_ids"])
        ]
        for sample in samples:
            sample.messages = inputs["prompt_fields"].get("messages")
        args = MilesArguments(**self.caller.kwargs)
        return self.caller.function(args, samples[0] if self.caller.signature == "miles" else samples)
