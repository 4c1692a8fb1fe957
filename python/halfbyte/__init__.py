"""Post-train mixture-of-experts LLMs with experts frozen in NVFP4 and a LoRA on top."""

import sys

from . import _native
from ._engine import Engine
from ._native import Error, ExternalError, FileError, InvalidInputError, NonFiniteError, OutOfMemoryError
from ._sequences import Sample, Scores, Slopes, Tokens
from ._train import train

__all__ = [
    "Engine",
    "Error",
    "ExternalError",
    "FileError",
    "InvalidInputError",
    "NonFiniteError",
    "OutOfMemoryError",
    "Sample",
    "Scores",
    "Slopes",
    "Tokens",
    "train",
]
__version__ = _native.VERSION

# A reward's file needs the packages of this environment, whether or not it has been activated.
if sys.executable:
    _native.set_default_interpreter(sys.executable)
