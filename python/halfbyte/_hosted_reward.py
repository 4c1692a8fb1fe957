"""Rewards that are callables of this process. The native module sends them the requests that workers would get."""

import asyncio
import contextlib
import functools
import json
import re
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from . import _native

# The same code that worker processes run.
_caller_module: dict[str, Any] = {"__name__": "halfbyte_reward_caller"}
exec(compile(_native.REWARD_CALLER_SOURCE, "<halfbyte>", "exec"), _caller_module)  # noqa: S102


class ReplyChannel(Protocol):
    """The native side of one worker."""

    def send_reply(self, reply: bytes) -> None: ...

    def is_abandoned(self) -> bool: ...


def _is_event_loop_running() -> bool:
    with contextlib.suppress(RuntimeError):
        return asyncio.get_running_loop().is_running()
    return False


class HostedReward:
    """Adapts a callable to the protocol of a reward worker."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        unwrapped = function.func if isinstance(function, functools.partial) else function
        self.name = re.sub(r"\W", "", getattr(unwrapped, "__name__", type(unwrapped).__name__))
        self.caller: Any = None
        self.active_channel: ReplyChannel | None = None

    @property
    def last_error(self) -> BaseException | None:
        return self.caller.last_error if self.caller else None

    def start_worker(self, settings: str, channel: ReplyChannel) -> None:
        try:
            self.caller = self.caller or _caller_module["RewardCaller"](self.function, **json.loads(settings))
            channel.send_reply(self.caller.encode_ready_reply())
        except (_caller_module["UsageError"], ValueError) as error:
            channel.send_reply(_caller_module["encode_reply"]({"terminated": str(error)}))

    def handle_request(self, request: str, channel: ReplyChannel) -> None:
        try:
            self.active_channel = channel
            if self.caller.is_async and _is_event_loop_running():
                # This happens in a notebook. A thread can run only one event loop at a time.
                arguments = (request, channel.send_reply)
                thread = threading.Thread(target=self.caller.handle_request, args=arguments, daemon=True)
                thread.start()
                try:
                    thread.join()
                except KeyboardInterrupt:
                    # The thread still runs the caller's event loop, so the next request needs a new one.
                    self.caller.loop = None
                    raise
            else:
                self.caller.handle_request(request, channel.send_reply)
        finally:
            self.active_channel = None


@contextlib.contextmanager
def enforce_timeouts(rewards: list[HostedReward]) -> Iterator[None]:
    """Lets the native module interrupt a call that has timed out. Python allows that only on the main thread."""

    def interrupt_abandoned_call(*_: object) -> None:
        if any(reward.active_channel and reward.active_channel.is_abandoned() for reward in rewards):
            raise _native.RewardTimeout

    if not rewards or threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.signal(signal.SIGURG, interrupt_abandoned_call)
    try:
        yield
    finally:
        signal.signal(signal.SIGURG, previous_handler or signal.SIG_DFL)
