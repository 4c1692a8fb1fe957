"""Settings and rows are passed to the native module as JSON."""

import datetime
import json
import os
from collections.abc import Mapping
from typing import Any


def _convert_to_json_type(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, datetime.date):
        return value.isoformat()
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"{value!r} is not a string, number, path, list or dict")


def encode_json(value: Any) -> str:
    return json.dumps(value, default=_convert_to_json_type, allow_nan=False)
