"""The worker process: imports a reward function or an environment class, and serves requests on stdin and stdout."""

from __future__ import annotations

import contextlib
import functools
import importlib.machinery
import importlib.util
import json
import os
import select
import signal
import sys
import threading
import time
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from halfbyte_episode_server import EpisodeServer
from halfbyte_reward_caller import (
    MILES_TYPE_MODULES,
    JsonObject,
    RewardCaller,
    Sample,
    UsageError,
    encode_reply,
    exit_forked_children,
    format_exception,
)

# The time in which an idle worker can flush its files and run its exit handlers before it is killed.
SHUTDOWN_GRACE_SECONDS = 0.5
PR_SET_CHILD_SUBREAPER = 36


def adopt_orphaned_descendants() -> None:
    """Makes this process the parent of each descendant whose parent exits, whatever its session or process group."""
    # Some builds of Python lack ctypes. There, only the process group is killed.
    with contextlib.suppress(ImportError):
        import ctypes

        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def kill_descendants() -> None:
    """Kills the children of this process, and those that it adopts from them, until none is left."""
    with contextlib.suppress(ChildProcessError):
        while True:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
            killed_pids = []
            for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
                with contextlib.suppress(OSError):
                    parent_pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
                    if parent_pid == os.getpid():
                        os.kill(pid, signal.SIGKILL)
                        killed_pids.append(pid)
            if not killed_pids:
                return
            for pid in killed_pids:
                os.waitpid(pid, 0)


def supervise_worker(worker_pid: int) -> NoReturn:
    """Reports the exit status of the worker, and kills it and its descendants when halfbyte closes stdin.

    The supervisor is a separate process, because a worker that is stuck in C code runs no threads or signal handlers.
    """

    def kill_worker_on_hangup() -> None:
        poller = select.poll()
        poller.register(0, select.POLLHUP)
        poller.poll()
        time.sleep(SHUTDOWN_GRACE_SECONDS)
        os.kill(worker_pid, signal.SIGKILL)

    try:
        threading.Thread(target=kill_worker_on_hangup, daemon=True).start()
        # A scheduler signals every process of a job, and the supervisor must outlive the others.
        for name in "INT", "TERM", "HUP", "QUIT", "USR1", "USR2":
            signal.signal(signal.Signals["SIG" + name], signal.SIG_IGN)
        exited_pid = wait_status = 0
        while exited_pid != worker_pid:
            exited_pid, wait_status = os.wait()
        exit_code = os.waitstatus_to_exitcode(wait_status)
        status = f"was killed ({signal.strsignal(-exit_code)})" if exit_code < 0 else f"exited with status {exit_code}"
        os.write(1, encode_reply({"terminated": f"the Python process {status}"}) + b"\n")
    finally:
        try:
            kill_descendants()
        finally:
            os.killpg(0, signal.SIGKILL)
    raise AssertionError("the killed process group includes the supervisor")


def install_miles_stubs() -> None:
    """Lets a reward import the `Sample` class of Miles, usually for annotations, when Miles is not installed."""
    for module_name in MILES_TYPE_MODULES:
        package = module_name.split(".")[0]
        if importlib.util.find_spec(package) is None:
            for name in package, f"{package}.utils", module_name:
                sys.modules[name] = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None))
            vars(sys.modules[module_name])["Sample"] = Sample


def import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise UsageError(f"there is no file {path}")
    # The module is named after its file, so that its functions can be pickled. But a `math.py` must not shadow `math`.
    conflict = path.stem in sys.modules or "." in path.stem or importlib.util.find_spec(path.stem)
    is_same_file = isinstance(conflict, importlib.machinery.ModuleSpec) and conflict.origin == str(path)
    name = path.stem if not conflict or is_same_file else "halfbyte_reward"
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, loader, origin=str(path)))
    module.__file__ = str(path)
    sys.modules[name] = module
    # This bypasses the loader, whose bytecode cache misses an edit in the same second that preserves the file size.
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module


def load_handler(settings: JsonObject) -> RewardCaller | EpisodeServer:
    """Imports the object that `settings` names. `WorkerSettings` in `process.rs` defines the keys."""
    location = settings["location"]
    attribute = settings["attribute"]
    path = Path(location).absolute()
    if settings["is_file"]:
        sys.path.append(str(path.parent))
    sys.path.append(os.getcwd())
    install_miles_stubs()
    module = import_file(path) if settings["is_file"] else importlib.import_module(location)
    try:
        target: Any = functools.reduce(getattr, attribute.split("."), module)
    except AttributeError:
        names = [name for name, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise UsageError(f"{location} has no `{attribute}`; it defines {', '.join(names) or 'no function'}") from None
    if settings["is_environment"]:
        return EpisodeServer(target, settings["kwargs"])
    if not callable(target):
        raise UsageError(f"`{attribute}` is a {type(target).__name__}, not a function")
    return RewardCaller(target, settings["signature"], settings["kwargs"])


def main() -> None:
    # This line is PROTOCOL_START_MARKER of `process.rs`.
    os.write(1, b"\nhalfbyte\n")
    # With `stty tostop`, printing from a background process group would stop the worker.
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    adopt_orphaned_descendants()
    if worker_pid := os.fork():
        supervise_worker(worker_pid)
    # The protocol moves to private descriptors. User code and its subprocesses read /dev/null and print to stderr.
    requests = os.fdopen(os.dup(0), "rb")
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    reply_lock = threading.Lock()

    attached_streams = [requests, replies]

    def detach_from_protocol() -> None:
        with open(os.devnull, "r+b") as null_device:
            while attached_streams:
                os.dup2(null_device.fileno(), attached_streams.pop().fileno(), inheritable=False)

    # A process that user code forks must neither consume a request nor send a reply.
    os.register_at_fork(after_in_child=detach_from_protocol)

    def send_reply(line: bytes) -> None:
        with reply_lock, contextlib.suppress(BrokenPipeError):
            replies.write(line + b"\n")
            replies.flush()

    settings = json.loads(requests.readline())
    try:
        with exit_forked_children():
            handler = load_handler(settings)
    except (Exception, SystemExit) as error:
        context = "" if isinstance(error, UsageError) else f"while {sys.executable} imported {settings['location']}, "
        send_reply(encode_reply({"terminated": context + format_exception(error)}))
        return
    send_reply(handler.encode_ready_reply())
    for request in requests:
        # A line without a newline was truncated by the shutdown.
        if request.endswith(b"\n"):
            handler.handle_request(request, send_reply)
