"""A CSV file of image paths, with optional labels, splits and masks."""

import csv
import io
import json
from dataclasses import dataclass
from pathlib import Path

from shapeval.data.file_discovery import read_annotation_file
from shapeval.data.items import Split
from shapeval.data.split_directories import SPLIT_WORDS
from shapeval.errors import ShapevalError

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
COLUMN_NAMES = {
    "path": ("path", "file", "filename", "filepath", "image", "imagepath"),
    "label": ("label", "class", "category", "target"),
    "split": ("split", "subset"),
    "mask": ("mask", "maskpath"),
}
"""The accepted headers of each column, in lower case and without spaces and underscores."""


@dataclass(frozen=True)
class TableRow:
    """One image. ``name`` and ``mask`` are paths as written, relative to the table's directory or absolute."""

    name: str
    label: str | None
    split: Split
    mask: str | None


def read_label_table(path: Path) -> list[TableRow]:
    """Read a table as spreadsheets save it: separated by commas, semicolons or tabs, with a header row.

    Raises:
        ShapevalError: If a column is missing or ambiguous, or a row is invalid. The message names the row.
    """
    content = read_annotation_file(path)
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeError:  # Excel's plain CSV.
        text = content.decode("cp1252", errors="replace")
    lines = io.StringIO(text, newline="").readlines()
    header_index = next(
        (index for index, line in enumerate(lines) if line.strip(",;\t\r\n ") and not line.startswith("sep=")), None
    )
    if header_index is None:
        raise ShapevalError(f"'{path}' is empty.")
    reader = csv.reader(
        lines[header_index:], delimiter=max(",;\t", key=lines[header_index].count), skipinitialspace=True, strict=True
    )
    rows: dict[str, TableRow] = {}
    try:
        header = next(reader)
        columns = _locate_columns(header)
        for cells in reader:
            if any(map(str.strip, cells)):
                row = _parse_row(cells, columns, len(header))
                if rows.setdefault(row.name, row) != row:
                    raise ValueError(f"'{row.name}' is listed again with another label, split or mask")
    except (ValueError, csv.Error) as error:
        raise ShapevalError(f"'{path}', row {header_index + reader.line_num}: {error}.") from None
    if not rows:
        raise ShapevalError(f"'{path}' has a header, but no rows.")
    return list(rows.values())


def _locate_columns(header: list[str]) -> dict[str, int]:
    keys = ["".join(name.casefold().replace("_", " ").split()) for name in header]
    columns = {}
    for column, names in COLUMN_NAMES.items():
        indices = [index for index, key in enumerate(keys) if key == column] or [
            index for index, key in enumerate(keys) if key in names
        ]
        if len(indices) > 1:
            raise ValueError(
                f"the columns {[header[index] for index in indices]} could each be the {column}. Rename one"
            )
        if indices:
            columns[column] = indices[0]
    if "path" not in columns or ("label" not in columns and len(columns) < len([key for key in keys if key])):
        raise ValueError(f"expected a header with the columns path and label, but got {header!r:.200}")
    return columns


def _parse_row(cells: list[str], columns: dict[str, int], column_count: int) -> TableRow:
    if any(map(str.strip, cells[column_count:])):
        raise ValueError(f"it has {len(cells)} cells, but the header has {column_count}. Quote text with a separator")
    values = {column: cells[index].strip() if index < len(cells) else "" for column, index in columns.items()}
    if not values["path"]:
        raise ValueError("the path is empty")
    split = SPLIT_WORDS.get(values.get("split", "test").casefold())
    if split is None:
        raise ValueError(f"the split must be train, val or test, but got '{values['split']}'")
    name, mask = (values.get(column, "").replace("\\", "/").removeprefix("./") for column in ("path", "mask"))
    return TableRow(name, " ".join(values.get("label", "").split()) or None, split, mask or None)
