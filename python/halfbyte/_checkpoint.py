"""Replaces an engine's checkpoint in a directory that may also hold the user's files."""

import os
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ._native import InvalidInputError

_TEMPORARY_DIRECTORY_NAME = ".draft"
# A complete checkpoint whose files are being moved to their final paths.
_PENDING_DIRECTORY_NAME = ".pending"
_STATE_FILE_NAME = "optimizer.json"


def save_checkpoint(directory: Path, write_files: Callable[[Path], None]) -> Path:
    """Saves what `write_files` writes, and returns its adapter or model. One rename commits the new checkpoint."""
    finish_pending_save(directory)
    temporary_directory = directory / _TEMPORARY_DIRECTORY_NAME
    shutil.rmtree(temporary_directory, ignore_errors=True)
    temporary_directory.mkdir(parents=True)
    try:
        write_files(temporary_directory)
        [result] = [directory / path.name for path in temporary_directory.iterdir() if path.is_dir()]
        # The other kind of checkpoint would be loaded with this one's moments.
        if (directory / ("master_weights.safetensors" if result.name == "adapter" else "adapter")).exists():
            raise InvalidInputError(f"{directory} holds what another kind of engine saved; choose another directory")
        if result.name == "model" and result.exists() and not (directory / _STATE_FILE_NAME).exists():
            raise InvalidInputError(f"{result} is not an earlier save, and would be overwritten")
        temporary_directory.rename(directory / _PENDING_DIRECTORY_NAME)
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)
    # Ctrl-C waits for this thread.
    with ThreadPoolExecutor(1) as executor:
        executor.submit(finish_pending_save, directory).result()
    return result


def finish_pending_save(directory: Path) -> None:
    """Moves the files of a committed checkpoint to their final paths, also after a kill during an earlier attempt."""
    pending_directory = directory / _PENDING_DIRECTORY_NAME
    if not pending_directory.is_dir():
        return
    _sync_directory(directory)
    names = [path.relative_to(pending_directory) for path in pending_directory.rglob("*") if path.is_file()]
    # All old files are removed first, so that no reader finds files of two checkpoints.
    for name in names:
        (directory / name).unlink(missing_ok=True)
    # The adapter or model precedes the optimizer's files, and its weights follow the files that describe them.
    for name in sorted(names, key=lambda name: (len(name.parts) == 1, name.suffix == ".safetensors")):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (pending_directory / name).replace(directory / name)
    shutil.rmtree(pending_directory)


def _sync_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
