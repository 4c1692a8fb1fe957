"""A run on an existing Ray cluster: the trainer's ranks, and rollout servers that are restarted when they die."""

import contextlib
import functools
import os
import secrets
import socket
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from . import _native, _train
from ._native import Error, InvalidInputError
from ._signals import interrupt_on_termination

__all__ = ["train"]

_TOKEN_VARIABLE = "HALFBYTE_TOKEN"
_MAX_RESTARTS = 5
# When one rank fails, the others exit too. The lowest rank has the most specific error.
_RANK_EXIT_TIMEOUT_SECONDS = 10


def train(
    config: str | os.PathLike[str] | Mapping[str, Any],
    reward: _train.RewardTerm | Sequence[_train.RewardTerm] | None = None,
    *,
    overrides: Mapping[str, Any] | Sequence[str] = (),
    gpus: int = 1,
    servers: int = 0,
    server_gpus: int | None = None,
    server_options: Sequence[str] = (),
    cpus: float = 1,
    timeout: float = 600,
) -> Path:
    """Like `halfbyte.train`, with one rank on each of `gpus` GPUs of the cluster, or with 0 in one CPU process.

    It also starts `servers` rollout servers, each on `server_gpus` GPUs (by default `gpus`) and with `server_options`
    for `halfbyte serve`. Every process reserves `cpus`. `timeout` is the number of seconds to wait for these resources.
    """
    server_gpus = gpus if server_gpus is None else server_gpus
    if not all(isinstance(count, int) and count >= 0 for count in (gpus, servers, server_gpus)):
        raise InvalidInputError("gpus, servers and server_gpus must be whole numbers, at least 0")
    if isinstance(server_options, str):
        raise InvalidInputError('server_options must be a list, such as ["--tp", "4"]')
    if server_gpus != gpus and not any(option.startswith("--gpus") for option in server_options):
        # The run's parallel configuration is for another world size.
        server_options = ["--gpus", str(max(server_gpus, 1)), *server_options]
    if isinstance(overrides, Mapping):
        reward = overrides.get("rl.reward") if reward is None else reward
    assignments = _train.format_overrides(overrides)
    if not ray.is_initialized():
        ray.init(address="auto")

    with interrupt_on_termination(), contextlib.ExitStack() as reservations:
        trainer = _RankGroup("halfbyte trainer", gpus, cpus, reservations)
        server_groups = [
            _RankGroup(f"halfbyte server {number}", server_gpus, cpus, reservations) for number in range(servers)
        ]
        token = os.environ.get(_TOKEN_VARIABLE, "").strip() or (secrets.token_urlsafe() if server_groups else "")
        for group in trainer, *server_groups:
            group.wait_for_placement(timeout, token)
        for server in server_groups:
            address = ["--host", server.host, "--port", str(server.port)]
            server.start_ranks(_run_server, [*address, *server_options, *_format_run_arguments(config, assignments)])
        if server_groups:
            assignments.append(_train.format_override("rl.servers", [server.url for server in server_groups]))
        trainer.start_ranks(_train.train, config, reward, overrides=assignments)
        try:
            _supervise_servers(trainer, server_groups)
        except (KeyboardInterrupt, Error):
            # This is the trainer's Ctrl-C, after which it saves.
            _cancel_tasks(trainer.tasks[:1], force=False)
            _wait_for_save(trainer.tasks[:1])
            raise
        if failure := trainer.get_failure():
            raise failure
        return Path(ray.get(trainer.tasks[0]))


def _format_run_arguments(config: str | os.PathLike[str] | Mapping[str, Any], assignments: list[str]) -> list[str]:
    """Returns the arguments with which `halfbyte serve` loads the run's model."""
    if not isinstance(config, Mapping):
        return ["--run", os.path.expanduser(config), *assignments]
    tables = {key: value for key, value in config.items() if key != "rl" and value is not None}
    return [
        "--run",
        os.devnull,
        *_train.format_overrides(tables),
        *(assignment for assignment in assignments if not assignment.startswith("rl.")),
    ]


def _supervise_servers(trainer: "_RankGroup", server_groups: list["_RankGroup"]) -> None:
    """Restarts failed servers until a rank of the trainer has ended."""
    while True:
        owners = {task: group for group in (trainer, *server_groups) for task in group.tasks}
        group = owners[ray.wait(list(owners))[0][0]]
        if group is trainer:
            return
        failure = group.get_failure() or Error(f"{group.name} has ended")
        if group.restart_count < _MAX_RESTARTS:
            print(f"warning: {failure}; restarting it", file=sys.stderr)
            group.restart_ranks()
            continue
        print(f"warning: {failure}; not restarting it again", file=sys.stderr)
        server_groups = [other for other in server_groups if other is not group]
        if not server_groups:
            raise failure


def _wait_for_save(tasks: "list[ray.ObjectRef[Any]]") -> None:
    """Waits for cancelled `tasks`, even if a scheduler repeats its signal."""
    while True:
        with contextlib.suppress(_native.Terminated):
            ray.wait(tasks)
            return


def _cancel_tasks(tasks: "list[ray.ObjectRef[Any]]", *, force: bool) -> None:
    # Ray aborts this process if it cancels a task whose result it is still storing.
    _, running = ray.wait(tasks, num_returns=len(tasks), timeout=0, fetch_local=False)
    for task in running:
        ray.cancel(task, force=force)


def _find_address() -> tuple[str, int, int]:
    """Returns this node's address and two free ports."""
    host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with (
        socket.create_server((host, 0), family=family) as first,
        socket.create_server((host, 0), family=family) as second,
    ):
        return host, first.getsockname()[1], second.getsockname()[1]


def _run_server(arguments: list[str]) -> None:
    _native.execute_command(["halfbyte", "serve", *arguments])


def _run_rank(variables: dict[str, str], working_directory: str, work: Callable[[], Any]) -> Any:
    os.environ.update(variables)
    # Relative paths then mean what they do to the caller, unless the node has a working directory of its own.
    with contextlib.suppress(OSError):
        os.chdir(working_directory)
    return work()


class _RankGroup:
    """The ranks of the trainer or of one server, each a task in a process of its own."""

    def __init__(self, name: str, gpus: int, cpus: float, reservations: contextlib.ExitStack) -> None:
        self.name = name
        self.restart_count = 0
        self.resources = {"num_cpus": cpus, "num_gpus": min(gpus, 1)}
        self.bundles = list(range(max(gpus, 1)))
        self.placement_group: PlacementGroup = placement_group(
            [{"CPU": cpus, "GPU": min(gpus, 1)} for _ in self.bundles], "PACK"
        )
        # Removing the placement group also ends its processes.
        reservations.callback(remove_placement_group, self.placement_group)
        self.tasks: list[ray.ObjectRef[Any]] = []

    def wait_for_placement(self, timeout: float, token: str) -> None:
        if not self.placement_group.wait(timeout):
            raise Error(
                f"within {timeout} s the cluster had no free resources for {self.name}: {self.placement_group.bundle_specs}"
            )
        addresses = ray.get([self._submit_task(bundle, ray.remote(_find_address)) for bundle in self.bundles])
        # The ranks of a node must be consecutive.
        self.bundles.sort(key=lambda bundle: addresses[bundle][0])
        self.host, self.port, rendezvous_port = addresses[self.bundles[0]]
        self.url = f"http://[{self.host}]:{self.port}" if ":" in self.host else f"http://{self.host}:{self.port}"
        # Ray shows each rank only its own GPU.
        self.variables = {"WORLD_SIZE": str(len(self.bundles)), "LOCAL_RANK": "0", _TOKEN_VARIABLE: token}
        self.variables |= {"MASTER_ADDR": self.host, "MASTER_PORT": str(rendezvous_port)}
        if not self.resources["num_gpus"]:
            # Ray shows all GPUs of the node to a task that has reserved none.
            self.variables["CUDA_VISIBLE_DEVICES"] = ""

    def start_ranks(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> None:
        self.work = functools.partial(function, *arguments, **keywords)
        task = ray.remote(max_calls=1)(_run_rank)
        working_directory = os.getcwd()
        ranks = [{**self.variables, "RANK": str(rank)} for rank in range(len(self.bundles))]
        self.tasks = [
            self._submit_task(bundle, task, variables, working_directory, self.work)
            for bundle, variables in zip(self.bundles, ranks, strict=True)
        ]

    def restart_ranks(self) -> None:
        _cancel_tasks(self.tasks, force=True)
        self.restart_count += 1
        self.start_ranks(self.work)

    def get_failure(self) -> Error | None:
        """Returns the error of the lowest rank that failed. Call it once a rank has ended."""
        ended, _ = ray.wait(self.tasks, num_returns=len(self.tasks), timeout=_RANK_EXIT_TIMEOUT_SECONDS)
        for rank, task in enumerate(self.tasks):
            name = f"{self.name}, rank {rank}" if len(self.tasks) > 1 else self.name
            try:
                if task in ended:
                    ray.get(task)
            except RayError as error:
                failure = Error(f"{name}: {error.cause if isinstance(error, RayTaskError) else error}")
                failure.__cause__ = error
                return failure
        return None

    def _submit_task(self, bundle: int, task: Any, *arguments: Any) -> Any:
        strategy = PlacementGroupSchedulingStrategy(self.placement_group, bundle)
        return task.options(name=self.name, scheduling_strategy=strategy, max_retries=0, **self.resources).remote(
            *arguments
        )
