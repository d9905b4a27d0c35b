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

_WRITTEN_AS_TEXT = (datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, uuid.UUID, Path)
_PREFIX = "mila-records-"
# A file in the temporary folder of this call or of an earlier one, with the name of its argument.
_FILE = rf"[^\s\"`]*{_PREFIX}\w+[/\\]+([\w/-]+)(?:\.jsonl)?"
_REWORDINGS = [
    (rf'`data.train` was \["{_FILE}"\] and is now \["{_FILE}"\]', "its records or their order differ"),
    (rf"no file matches {_FILE}.*", r"the run's records were given in memory; give them again as `\1`"),
    (rf"{_FILE}[:,]? line (\d+)", r"`\1`, record \2"),
    (_FILE, r"`\1`"),
]


def _is_instance(value: object, module: str, *names: str) -> bool:
    """Whether `value` is of one of these classes. A package that has not been imported has made no value."""
    classes = [getattr(sys.modules.get(module), name, None) for name in names]
    return any(isinstance(kind, type) and isinstance(value, kind) for kind in classes)


def _nested(value: Any) -> Any:
    """`value` as JSON can hold it. Every kind of missing value is null."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None if math.isnan(value) else str(value)
    if isinstance(value, Mapping):
        return {str(key): _nested(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_nested(item) for item in value]
    if _is_instance(value, "pandas.api.typing", "NAType", "NaTType"):
        return None
    if isinstance(value, _WRITTEN_AS_TEXT) or _is_instance(value, "pandas", "Interval", "Period"):
        return str(value)
    if hasattr(value, "tolist"):
        return _nested(value.tolist())
    raise TypeError(type(value).__name__)


def _cell(column: object, value: Any) -> Any:
    try:
        cell = _nested(value)
    except TypeError as kind:
        raise ValueError(
            f"its `{column}` has a value of type {kind}, which is no text; drop that column"
        ) from None
    # pandas makes floats of a column's whole numbers once one is missing, and they stay so in all that is
    # made from it. A label of 7 must be the same text in every split.
    return int(cell) if isinstance(cell, float) and cell.is_integer() and abs(cell) <= 2**53 else cell


def _frame_records(frame: Any, name: str) -> Iterator[dict[Any, Any]]:
    if not frame.columns.is_unique:
        twice = frame.columns[frame.columns.duplicated()][0]
        raise Error(f"`{name}` has two columns named `{twice}`; rename one")
    # Widened by way of its digits, a float32 of 0.1 stays 0.1.
    narrow = frame.select_dtypes("float32").columns
    frame = frame.astype(dict.fromkeys(narrow, str)).astype(dict.fromkeys(narrow, float))
    return (dict(zip(frame.columns, row, strict=True)) for row in frame.itertuples(index=False, name=None))


def _data_set_records(data_set: Any) -> Iterator[dict[str, Any]]:
    """A class label becomes its name, unless it may be the index of a choice."""
    features = data_set.features or {}
    is_quiz = any(key.lower() in {"choices", "options"} for key in features)
    names = {key: kind.names for key, kind in features.items() if hasattr(kind, "names") and not is_quiz}
    for record in data_set.with_format(None):
        for key, own in names.items():
            record[key] = None if record[key] in {None, -1} else own[record[key]]
        yield record


def _write(data: Any, name: str, file: Path) -> None:
    if _is_instance(data, "pandas", "DataFrame"):
        data = _frame_records(data, name)
    elif _is_instance(data, "datasets", "Dataset", "IterableDataset"):
        data = _data_set_records(data)
    elif isinstance(data, Mapping | bytes) or not isinstance(data, Iterable) or hasattr(data, "columns"):
        kind = f"{type(data).__module__.partition('.')[0]}.{type(data).__name__}".removeprefix("builtins.")
        raise TypeError(
            f"`{name}` must be a path, a list of dicts, a pandas frame or a data set, not a {kind}"
        )
    count = 0
    with file.open("w", encoding="utf-8") as lines:
        try:
            for record in data:
                if not isinstance(record, Mapping):
                    raise ValueError(f'it is a {type(record).__name__}; give dicts, such as {{"text": ...}}')
                cells = {str(column): _cell(column, value) for column, value in record.items()}
                lines.write(json.dumps(cells, ensure_ascii=False) + "\n")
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
            return [_options.path(data)]
        if (
            isinstance(data, list | tuple)
            and data
            and all(isinstance(item, str | os.PathLike) for item in data)
        ):
            return [_options.path(path) for path in data]
        self._folder = self._folder or TemporaryDirectory(prefix=_PREFIX)
        place = Path(self._folder.name, name)
        if isinstance(data, Mapping) and _is_instance(data, "datasets", "DatasetDict", "IterableDatasetDict"):
            # The names of a folder's files say which split each is.
            place.mkdir()
            for split, records in data.items():
                _write(records, f"{name}/{split}", place / f"{split}.jsonl")
            return [str(place)]
        _write(data, name, place.with_suffix(".jsonl"))
        return [str(place.with_suffix(".jsonl"))]


def reworded(message: str) -> str:
    """`message`, with the arguments' names in place of the temporary files'."""
    for pattern, words in _REWORDINGS if _PREFIX in message else []:
        message = re.sub(pattern, words, message)
    return message
