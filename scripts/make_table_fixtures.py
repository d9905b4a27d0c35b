"""Writes tests/fixtures/tables: Parquet files from PyArrow, and the same records as JSON Lines."""

import json
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from common import ROOT

FOLDER = ROOT / "tests/fixtures/tables"
CODECS = ["none", "snappy", "gzip", "brotli", "lz4", "zstd"]

TICKETS: list[dict[str, Any]] = [
    {"id": 1, "body": 'the "code", please;', "queue": "007"},
    {"id": 2, "body": "two\nlines\twith a tab", "queue": "NA"},
    {"id": 3, "body": " café 猫 ", "queue": "1.50"},
    {"id": 4, "body": "no answer yet", "queue": None},
    {"id": 5, "body": "null", "queue": "TRUE"},
]


def call(name: str, **arguments: object) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


CHATS: list[dict[str, Any]] = [
    {"messages": [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "ho"}]},
    {
        "messages": [
            {"role": "user", "content": "sum"},
            {"role": "assistant", "tool_calls": [call("add", a=1, b=2), call("say", text="x")]},
            {"role": "tool", "content": "3"},
            {"role": "assistant", "content": "3", "reasoning_content": "easy"},
        ]
    },
    {
        "messages": [
            {"role": "user", "content": "a"},
            {"role": "assistant", "content": "bad", "weight": 0},
            {"role": "user", "content": "b"},
            {"role": "assistant", "content": "good", "weight": 1},
        ]
    },
]


def write(name: str, records: list[dict[str, Any]], codecs: list[str]) -> None:
    (FOLDER / f"{name}.jsonl").write_text("".join(f"{json.dumps(record)}\n" for record in records))
    table = pa.Table.from_pylist(records)
    for codec in codecs:
        path = FOLDER / f"{name}-{codec}.parquet"
        pq.write_table(table, path, compression=codec, row_group_size=2, store_schema=False)


def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    write("tickets", TICKETS, CODECS)
    write("chats", CHATS, ["snappy"])


if __name__ == "__main__":
    main()
