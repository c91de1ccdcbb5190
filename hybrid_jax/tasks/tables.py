"""Reads named columns of a CSV or JSON Lines file, row by row, with each row's line."""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from etils import epath

from hybrid_jax.options import ConfigError

MAX_BYTES = 2**29
_CSV, _JSON_LINES = (".csv", ".tsv", ".txt"), (".jsonl", ".ndjson", ".json")
_DELIMITERS = ",;\t|"
_HEADER_SEARCH_LINES = 50
# As a CSV writer leaves them, quotes enclose whole cells.
_WELL_QUOTED_CELLS = re.compile(r"""(?:(?: *"(?:[^"]++|"")*+" *|[^"\t\r\n]*+)(?:[\t\r\n]|\Z))*+""")


class Row(NamedTuple):
    line: int
    values: Sequence[Any]


class ColumnError(ConfigError):
    """A wanted column is missing, or comes twice."""


def fault(path: epath.Path, line: int, message: str) -> ConfigError:
    return ConfigError(f"{path}, line {line}: {message}")


def is_csv(path: epath.Path) -> bool:
    return path.suffix.lower() in _CSV


def read(path: epath.Path, columns: Sequence[str]) -> Iterator[Row]:
    """Skips only what holds no example: blank lines, and a CSV's title and repeated header."""
    if path.suffix.lower() not in _CSV + _JSON_LINES:
        raise ConfigError(f"{path} must end in one of {', '.join(_CSV + _JSON_LINES)}.")
    if not path.exists() or path.is_dir():
        raise ConfigError(f"The data file {path} does not exist.")
    if path.stat().length > MAX_BYTES:
        raise ConfigError(f"{path} is past the limit of {MAX_BYTES // 2**20} MiB.")
    lines = io.StringIO(decoded(path), newline="").readlines()
    wanted = [_plain(column) for column in columns]
    return (_csv_rows if is_csv(path) else _json_rows)(path, lines, wanted)


def decoded(path: epath.Path) -> str:
    try:
        return path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise fault(path, line, "this is not UTF-8 text. Save the file as UTF-8.") from error


def _plain(name: str) -> str:
    return name.strip().strip("\ufeff").casefold()


def _indices(path: epath.Path, line: int, names: list[str], wanted: list[str]) -> list[int]:
    for column in wanted:
        if names.count(column) != 1:
            found = ", ".join(map(repr, names))[:200]
            raise ColumnError(*fault(path, line, f"expected one {column!r} among {found}.").args)
    return [names.index(column) for column in wanted]


def _json_rows(path: epath.Path, lines: list[str], wanted: list[str]) -> Iterator[Row]:
    advice = "Each line must hold one JSON object, as pandas writes with lines=True."
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            pairs = json.loads(line.lstrip("\ufeff"), object_pairs_hook=tuple)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            raise fault(path, number, f"not valid JSON ({reason}). {advice}") from error
        if not isinstance(pairs, tuple):
            raise fault(path, number, f"not an object. {advice}")
        at = _indices(path, number, [_plain(name) for name, _ in pairs], wanted)
        yield Row(number, [pairs[index][1] for index in at])


def _csv_rows(path: epath.Path, lines: list[str], wanted: list[str]) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))
    header_line, delimiter, names = _header(path, lines, wanted)
    at = _indices(path, header_line, names, wanted)
    named = [index for index, name in enumerate(names) if name]
    for number, cells in _read_records(path, lines, delimiter, len(names)):
        filled = [index for index, cell in enumerate(cells) if cell.strip()]
        if not filled or [_plain(cell).strip('"') for cell in cells] == names:
            continue
        if number < header_line:
            if len(filled) > 1:
                raise fault(path, number, f"a row stands above the header, in line {header_line}.")
        elif filled[-1] > named[-1] or len(cells) <= max(at):
            raise fault(
                path,
                number,
                f"{len(cells)} cells under a header of {named[-1] + 1}. "
                f"A cell that holds {delimiter!r} needs quotes.",
            )
        else:
            yield Row(number, [cells[index] for index in at])


def _header(path: epath.Path, lines: list[str], wanted: list[str]) -> tuple[int, str, list[str]]:
    """The line and the delimiter that show the most wanted names, and all its names."""
    candidates = [
        (number, delimiter, [_plain(name) for name in names])
        for number, line in enumerate(lines[:_HEADER_SEARCH_LINES], start=1)
        if line.strip()
        for delimiter in _DELIMITERS
        for names in csv.reader([line], delimiter=delimiter, skipinitialspace=True)
    ]
    if not candidates:
        raise ConfigError(f"{path} has no header in its first {_HEADER_SEARCH_LINES} lines.")
    return max(candidates, key=lambda x: (len(set(wanted) & set(x[2])), len(x[2]) > 1))


def _read_records(
    path: epath.Path, lines: list[str], delimiter: str, column_count: int
) -> list[tuple[int, list[str]]]:
    """Returns each record with its first line. Tab-separated files may or may not use quoting."""
    if delimiter == "\t" and not _WELL_QUOTED_CELLS.fullmatch("".join(lines)):
        return _parse_records(path, lines, delimiter, is_quoted=False)
    records = _parse_records(path, lines, delimiter, is_quoted=True)
    ends = [*(number for number, _ in records[1:]), len(lines) + 1]
    spans = [lines[start - 1 : end - 1] for (start, _), end in zip(records, ends, strict=True)]
    known_cells = {x.strip() for (_, cells) in records for x in cells}
    for (number, _), span in zip(records, spans, strict=True):
        if len(span) == 1 or any(x.count(delimiter) != column_count - 1 for x in span if x.strip()):
            continue
        # Each line of this record would be a row by itself.
        if delimiter == "\t":
            return _parse_records(path, lines, delimiter, is_quoted=False)
        first, last = (line.strip().split(delimiter) for line in (span[0], span[-1]))
        stray = [x for x in zip(first, last, strict=True) if '"' not in x[0] + x[1]]
        if stray and all(x.strip() in known_cells for pair in stray for x in pair):
            raise fault(
                path,
                number,
                f"a quote joins the {len(span)} rows from here into one. Enclose a cell that has "
                "a quote in quotes and double its own, or save the rows as JSON Lines.",
            )
    return records


def _parse_records(
    path: epath.Path, lines: list[str], delimiter: str, is_quoted: bool
) -> list[tuple[int, list[str]]]:
    # Spaces stay in a cell, unless the file pads quoted cells with them.
    padding = re.compile(rf'(?:^|{re.escape(delimiter)}) +"|" +$')
    is_padded = is_quoted and any(padding.search(line.rstrip("\r\n")) for line in lines)
    reader = csv.reader(
        (line.rstrip(" \r\n" if is_padded else "\r\n") + "\n" for line in lines),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        skipinitialspace=is_padded,
        strict=True,
    )
    records, number = [], 1
    try:
        for cells in reader:
            records.append((number, cells))
            number = reader.line_num + 1
    except csv.Error as error:
        raise fault(path, number, f"not valid CSV ({error}). Check its quotes.") from error
    return records
