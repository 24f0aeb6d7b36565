"""Class labels, from a table as people save it, from an array, or from a folder per class."""

from __future__ import annotations

import codecs
import csv
import io
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantkit.data import arrays, limits, pictures
from quantkit.data.listing import counted, some, unreadable
from quantkit.errors import DataError

_LABEL_HEADING = re.compile(r"(true|gt|groundtruth)?(label|class|target|category|y)s?(id|idx|index|number)?")
# Spreadsheets write 7 as 7.0 or 7,00, and np.savetxt as 7.0e+00. 7,000 is left out as ambiguous.
_INDEX = re.compile(r"\+?(\d{1,9}([.,]0{1,2})?|\d([.,]\d+)?[eE]\+?0?[0-8])")
_SUFFIXES = pictures.SUFFIXES | arrays.SUFFIXES


class _Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def read_labels(labels: Any, files: Sequence[Path] = ()) -> NDArray[np.int64]:
    """One class index per sample, in order. `files` are the samples, where each is a file."""
    if not isinstance(labels, str | os.PathLike):
        return class_indices(labels, "labels")
    path = Path(labels)
    if path.is_dir():
        return _from_folders(path, files)
    if path.suffix.lower() not in arrays.SUFFIXES:
        return _from_table(path, files)
    content = arrays.read_arrays(path)
    if isinstance(content, arrays.Archive):
        names = [name for name in content if len(content) == 1 or _is_label_heading(name)]
        if len(names) != 1:
            raise DataError(f"{str(path)!r} holds {some(list(content))}; name one array 'labels'.")
        content = content[names[0]]
    return class_indices(content, repr(str(path)))


def class_indices(values: Any, where: str) -> NDArray[np.int64]:
    refusal = DataError(f"{where} must be one class index per sample: whole numbers from 0.")
    try:
        array = np.asarray(list(values) if isinstance(values, Iterator) else values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise refusal from error
    if array.dtype.kind not in "iufb" or array.shape[1:] not in ((), (1,)):
        raise refusal
    if not np.all((array >= 0) & (array < 2**31) & (array == np.round(array))):
        raise refusal
    return array.astype(np.int64).ravel()


def _from_folders(root: Path, files: Sequence[Path]) -> NDArray[np.int64]:
    """Folders named by number are that class. Others count from 0 in sorted order, as in torchvision."""
    if not files:
        raise DataError("A folder per class labels only data that is one file per sample.")
    root, classes = _absolute(root), []
    for file in map(_absolute, files):
        if root not in file.parent.parents:
            raise DataError(f"{str(file)!r} is not inside a class folder of {str(root)!r}.")
        classes.append(file.relative_to(root).parts[0])
    if all(name.isdecimal() for name in set(classes)):
        return class_indices([int(name) for name in classes], "The folders' names")
    # Empty folders count too, or the classes after one would shift.
    names = sorted(entry.name for entry in root.iterdir() if entry.is_dir() and entry.name[0] != ".")
    index = {name: number for number, name in enumerate(names)}
    return np.array([index[name] for name in classes], np.int64)


def _absolute(path: Path) -> Path:
    return Path(os.path.normpath(path.absolute()))


def _from_table(path: Path, files: Sequence[Path]) -> NDArray[np.int64]:
    where, rows = repr(str(path)), _rows(path)
    keys = _file_keys(files)
    first = next((at for at, row in enumerate(rows) if _is_record(row, keys)), None)
    if first is None:
        sample = f", such as {files[0].name!r}," if files else ""
        raise DataError(
            f"{where} has no row with a file's name{sample} and its class index, or an index alone."
        )
    above, body = rows[:first], rows[first:]
    headings = next((row for row in reversed(above) if any(map(_is_label_heading, row.cells))), None)
    named = next((at for at, cell in enumerate(body[0].cells) if _names_a_file(cell, keys)), None)
    column = _label_column(headings, body[0], named, where)
    # Exports that were joined end to end repeat their headings.
    body = [row for row in body if not headings or row.cells != headings.cells]
    if named is None:
        return np.array([_index(row, column, where) for row in body], np.int64)
    if not files:
        raise DataError(
            f"{where} labels files by name, but the data is not one file per sample; list only indices."
        )

    found: dict[int, _Row] = {}
    for row in body:
        if (sample_index := _lookup(row.cell(named), keys, f"{where}, line {row.line}")) is not None:
            earlier = found.setdefault(sample_index, row)
            if _index(earlier, column, where) != _index(row, column, where):
                raise DataError(
                    f"{where}, lines {earlier.line} and {row.line}: two labels for {row.cell(named)!r}."
                )
    if missing := [file.name for at, file in enumerate(files) if at not in found]:
        raise DataError(f"{where} has no label for {counted(len(missing), 'file')}: {some(missing)}.")
    return np.array([_index(found[at], column, where) for at in range(len(files))], np.int64)


def _rows(path: Path) -> list[_Row]:
    """The rows that are neither blank nor comments, split at the separator that most lines have."""
    text = _text(path)
    lines = text.splitlines()[:200]
    delimiter = max("\t;|,", key=lambda mark: sum(mark in line for line in lines))
    if 2 * sum(delimiter in line for line in lines) < sum(bool(line.strip()) for line in lines):
        delimiter = " "
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [_Row(reader.line_num, [cell.strip().strip("'") for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise DataError(f"{str(path)!r}, line {reader.line_num}: {error}; is a quote left open?") from error
    return [row for row in rows if any(row.cells) and not re.match(r"#(\s|$)", row.cells[0])]


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(limits.LABELS_FILE_BYTES + 1)
        if len(content) > limits.LABELS_FILE_BYTES:
            raise DataError(
                f"{str(path)!r} is over the limit of {limits.LABELS_FILE_BYTES >> 20} MiB for labels."
            )
        if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise DataError(f"{str(path)!r} is a spreadsheet or an archive; save the labels as CSV.")
        if not content or content.startswith(b"version https://git-lfs"):
            raise ValueError("no labels")
        if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return content.decode("utf-16")
        try:
            return content.decode("utf-8-sig")
        except UnicodeDecodeError:
            return content.decode("cp1252")
    except (OSError, ValueError) as error:
        raise unreadable(path, "labels", error) from error


def _is_label_heading(cell: str) -> bool:
    return bool(_LABEL_HEADING.fullmatch(re.sub(r"[\W_]", "", cell.casefold())))


def _is_record(row: _Row, keys: dict[str, int | None]) -> bool:
    """Tells data from the titles and headings above it."""
    filled = [cell for cell in row.cells if cell]
    has_index = any(map(_INDEX.fullmatch, filled))
    if any(_names_a_file(cell, keys) for cell in filled):
        return has_index or (len(filled) > 1 and not any(map(_is_label_heading, filled)))
    return all(re.fullmatch(r"[-+]?\d[-+\d.,eE]*", cell) for cell in filled)


def _names_a_file(cell: str, keys: dict[str, int | None]) -> bool:
    # A bare number may equal the stem of 7.png, but is a label or a row number far more often.
    known = _key(cell) in keys and str(_whole_number(cell)) != cell
    return known or PurePosixPath(cell).suffix.lower() in _SUFFIXES


def _label_column(headings: _Row | None, record: _Row, named: int | None, where: str) -> int:
    filled = [at for at, cell in enumerate(record.cells) if cell and at != named]
    numeric = [at for at in filled if _INDEX.fullmatch(record.cells[at])]
    headed = [at for at, cell in enumerate(headings.cells if headings else ()) if _is_label_heading(cell)]
    candidates = [at for at in headed if at in numeric] or headed or numeric or filled
    if len(candidates) != 1 or (named is None and len(filled) > 1):
        raise DataError(
            f"{where}, line {record.line}: cannot tell the file and the label among {some(record.cells, 6)}; "
            "give each file's name with its extension, and head one column 'label'."
        )
    return candidates[0]


def _whole_number(cell: str) -> int | None:
    value = float(cell.replace(",", ".")) if _INDEX.fullmatch(cell) else 0.5
    return int(value) if value.is_integer() else None


def _index(row: _Row, column: int, where: str) -> int:
    if (index := _whole_number(row.cell(column))) is not None:
        return index
    raise DataError(
        f"{where}, line {row.line}: the label {row.cell(column)!r} is not a class index; "
        "give the position of the class in the model's output, from 0."
    )


def _key(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold().replace("\\", "/")


def _endings(name: str) -> list[str]:
    """'a/b/c.png', 'b/c.png' and 'c.png'."""
    parts = PurePosixPath(_key(name)).parts
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _file_keys(files: Sequence[Path]) -> dict[str, int | None]:
    """Each way to name a file, with its position; None where several files share the name."""
    spellings = [
        {*_endings(str(file)), *_endings(str(file.with_suffix("")))} for file in map(_absolute, files)
    ]
    uses = Counter(key for keys in spellings for key in keys)
    return {key: at if uses[key] == 1 else None for at, keys in enumerate(spellings) for key in keys}


def _lookup(name: str, keys: dict[str, int | None], where: str) -> int | None:
    """The position of the file that a row names, or None if it is not among the data."""
    key = next((key for key in _endings(name) if key in keys), None)
    if key is not None and keys[key] is None and key == _endings(name)[0]:
        raise DataError(f"{where}: several files are called {name!r}; write each with its folder.")
    return None if key is None else keys[key]
