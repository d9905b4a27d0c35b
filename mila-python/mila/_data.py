"""Data in memory becomes JSON Lines for the length of a call, and so is read just as a file is."""

import datetime
import decimal
import json
import math
import os
import re
import sys
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeAlias

from mila import _options
from mila._native import Error

Data: TypeAlias = _options.Path | Sequence[_options.Path] | Iterable[Any]
"""A path or a glob, or a list of those; a list of dicts; a pandas frame; or a `datasets` data set."""


def _is_instance(value: object, module: str, *names: str) -> bool:
    """Whether `value` is of one of these classes. A package that has not been imported has made no value."""
    classes = [getattr(sys.modules.get(module), name, None) for name in names]
    return any(isinstance(kind, type) and isinstance(value, kind) for kind in classes)


def _cell(value: Any) -> Any:
    """`value` as JSON can hold it. Every kind of missing value is null."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return None if math.isnan(value) else value
    if isinstance(value, Mapping):
        return {str(key): _cell(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_cell(item) for item in value]
    if _is_instance(value, "pandas.api.typing", "NAType", "NaTType"):
        return None
    if isinstance(
        value, datetime.date | datetime.time | datetime.timedelta | decimal.Decimal | uuid.UUID | Path
    ):
        return str(value)
    if hasattr(value, "tolist"):
        return _cell(value.tolist())
    raise ValueError(
        f"it has a value of type {type(value).__name__}, which is no text; leave that column out"
    )


def _frame_records(frame: Any, name: str) -> Iterator[dict[Any, Any]]:
    if not frame.columns.is_unique:
        twice = frame.columns[frame.columns.duplicated()][0]
        raise Error(f"`{name}` has two columns named `{twice}`; rename one")
    # pandas holds whole numbers as floats once one of them is missing, and 7 must not be learnt as 7.0.
    floats = frame.select_dtypes("floating")
    whole = {key for key, column in floats.items() if column.hasnans and (column.dropna() % 1 == 0).all()}
    for row in frame.itertuples(index=False, name=None):
        cells = zip(frame.columns, map(_cell, row), strict=True)
        yield {key: int(cell) if key in whole and cell is not None else cell for key, cell in cells}


def _write(data: Any, name: str, file: Path) -> None:
    if _is_instance(data, "pandas", "DataFrame"):
        data = _frame_records(data, name)
    elif _is_instance(data, "datasets", "Dataset", "IterableDataset"):
        data = data.with_format(None)
    elif isinstance(data, Mapping | bytes) or not isinstance(data, Iterable):
        kind = type(data).__name__
        raise TypeError(
            f"`{name}` must be a path, a list of dicts, a pandas frame or a data set, not a {kind}"
        )
    count = 0
    with file.open("w", encoding="utf-8") as lines:
        try:
            for record in data:
                if not isinstance(record, Mapping):
                    raise ValueError(f'it is a {type(record).__name__}; give dicts, such as {{"text": ...}}')
                lines.write(json.dumps(_cell(record), ensure_ascii=False, allow_nan=False) + "\n")
                count += 1
        except ValueError as error:
            raise Error(f"`{name}`, record {count + 1}: {error}") from error
    if count == 0:
        raise Error(f"`{name}` has no records")


class Spool:
    """A private temporary folder for the data of one call. It is made when it is first needed."""

    def __init__(self) -> None:
        self._folder: TemporaryDirectory[str] | None = None

    def close(self) -> None:
        if self._folder is not None:
            self._folder.cleanup()

    def sources(self, data: Data, name: str) -> list[str]:
        """The paths from which mila reads `data`, the argument `name`."""
        if isinstance(data, str | os.PathLike):
            return [os.fspath(data)]
        if (
            isinstance(data, list | tuple)
            and data
            and all(isinstance(item, str | os.PathLike) for item in data)
        ):
            return [os.fspath(path) for path in data]
        self._folder = self._folder or TemporaryDirectory(prefix="mila-")
        place = Path(self._folder.name, name)
        if isinstance(data, Mapping) and _is_instance(data, "datasets", "DatasetDict", "IterableDatasetDict"):
            # The names of a folder's files say which split each is.
            place.mkdir()
            for split, records in data.items():
                _write(records, f"{name}/{split}", place / f"{split}.jsonl")
            return [str(place)]
        _write(data, name, place.with_suffix(".jsonl"))
        return [str(place.with_suffix(".jsonl"))]

    def rename(self, message: str) -> str:
        """`message`, with the arguments' names in place of the temporary files'."""
        if self._folder is None:
            return message
        file = re.escape(self._folder.name + os.sep) + r"([\w/\\-]+)(?:\.jsonl)?"
        message = re.sub(file + r"[:,]? line (\d+)", r"`\1`, record \2", message)
        return re.sub(file, r"`\1`", message)
