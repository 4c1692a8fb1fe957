"""Writes the Parquet and Arrow files of `columnar_formats.rs` into this directory. Requires pyarrow."""

import datetime
import decimal
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

DIRECTORY = Path(__file__).parent


def create_chat(arguments: dict[str, str | None]) -> list[dict[str, object]]:
    call = {"type": "function", "function": {"name": "w9", "arguments": arguments}}
    return [{"role": "user", "content": "w5"}, {"role": "assistant", "content": "w6", "tool_calls": [call]}]


def write_parquet(name: str, columns: dict[str, object]) -> None:
    pq.write_table(pa.table(columns), DIRECTORY / name, write_statistics=False, store_schema=False)


write_parquet("struct_nulls.parquet", {"messages": [create_chat({"w10": "w11"}), create_chat({"w12": "w13"})]})
messages = [json.dumps(message) for message in create_chat({"w10": None})]
write_parquet("json_type.parquet", {"messages": pa.ListArray.from_arrays([0, 2], pa.array(messages, pa.json_()))})

table = pa.table(
    {
        "thumbnail": [b"\xff", b"\xff"],
        "prompt": [b"w5", b"w7"],
        "completion": pa.array(["w6", "w8"]).dictionary_encode(),
        "extra": [
            {"day": datetime.date(2024, 2, 29), "price": decimal.Decimal("1.50"), "tests": [{"name": None, "id": 1}]},
            {"day": None, "price": None, "tests": [{"name": "w9", "id": 2}]},
        ],
    }
)
pq.write_table(table, DIRECTORY / "types.parquet", write_statistics=False)
with pa.ipc.new_stream(DIRECTORY / "stream.arrow", table.schema) as writer:
    writer.write_table(table, max_chunksize=1)
with pa.ipc.new_file(
    DIRECTORY / "file.arrow", table.schema, options=pa.ipc.IpcWriteOptions(compression="lz4")
) as writer:
    writer.write_table(table)
