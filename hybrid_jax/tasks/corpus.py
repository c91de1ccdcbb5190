"""Pairs of inputs and targets from files: their tokens, vocabulary and splits."""

import collections
import dataclasses
import decimal
import hashlib
import math
import re
import sys
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from etils import epath

from hybrid_jax.options import ConfigError
from hybrid_jax.tasks import printed_lists, tables
from hybrid_jax.tasks.base import MAX_DIFFICULTY, Split

Unit = Literal["words", "characters"]
Tokens = tuple[str, ...]

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 10_000
_NUMBER = re.compile(r"-?\d+(\.\d+)?([eE][+-]\d+)?")
_MISSING = ("nan", "na", "n/a", "inf", "-inf", "infinity")
_SPREADSHEET_ERROR = re.compile(r"#(N/A|NAME\?|(DIV/0|NULL|NUM|REF|VALUE)!)")
_ROUNDED = re.compile(r"\d([.,]\d+)?E\+\d\d+")
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b"))


class Pair(NamedTuple):
    input: Tokens
    target: Tokens

    @property
    def fingerprint(self) -> int:
        text = "\0".join(self.input).encode(errors="surrogatepass")
        return int.from_bytes(hashlib.sha256(text).digest()[:7])


@dataclasses.dataclass
class _Spellings:
    """The distinct tokens of one column, in all its files, that may be forms of a number."""

    numbers: set[str] = dataclasses.field(default_factory=set)
    list_items: set[str] = dataclasses.field(default_factory=set)
    others: set[str] = dataclasses.field(default_factory=set)

    def compute_replacements(self, unscored: Sequence[str]) -> dict[str, str]:
        """Returns the token that stands for each spelling that is not its own."""
        by_token = collections.defaultdict(list)
        for text in self.numbers:
            if _NUMBER.fullmatch(text) and math.isfinite(float(text)) and not _is_integer(text):
                by_token[_text(float(text), None)].append(text)
            else:
                by_token[text].append(text)
        # 3.0 is the token 3. But 3.1 and 3.10 may be versions, so together they stay as written.
        replacements = {
            text: token
            for token, texts in by_token.items()
            for text in texts
            if len(texts) == 1 or (_is_integer(token) and decimal.Decimal(text) == int(token))
        }
        values = {x: _text(printed_lists.evaluate_item(x), None) for x in self.list_items}
        plain = {text for text, token in values.items() if text == token}
        rewritten = [token for text, token in values.items() if text != token]
        # Otherwise each item has one spelling, which serves as its token.
        if len(set(rewritten)) < len(rewritten) or {*unscored, *plain, *self.others} & {*rewritten}:
            replacements |= values
        return {text: token for text, token in replacements.items() if text != token}


def read(
    paths: Mapping[Split, epath.Path], columns: tuple[str, str], unit: Unit, unscored: Sequence[str]
) -> dict[Split, list[Pair]]:
    """With `unscored` tags, a target has a tag for each input token, and null is one of those."""
    spellings = _Spellings(), _Spellings()
    files = {x: _read_file(path, columns, unit, unscored, spellings) for x, path in paths.items()}
    replacements = (
        spellings[0].compute_replacements(()),
        spellings[1].compute_replacements(unscored),
    )
    for split, pairs in files.items():
        for line, pair in pairs.items():
            if any(replacements):
                cells = zip(pair, replacements, strict=True)
                pairs[line] = Pair(*(tuple(map(own.get, tokens, tokens)) for tokens, own in cells))
            if all(tag in unscored for tag in pairs[line].target):
                raise tables.fault(paths[split], line, "no position has a tag to score.")
    return {split: list(pairs.values()) for split, pairs in files.items()}


def _read_file(
    path: epath.Path,
    columns: tuple[str, str],
    unit: Unit,
    unscored: Sequence[str],
    spellings: Sequence[_Spellings],
) -> dict[int, Pair]:
    """Returns the pairs by line, with numbers as written, and adds their tokens to `spellings`."""
    blank = unscored[0] if unscored else None
    try:
        rows = list(tables.read(path, columns))
    except tables.ColumnError as error:
        raise ConfigError(f"{error} input_column and target_column choose other names.") from error
    if not rows:
        raise ConfigError(f"{path} holds no example.")
    if tables.is_csv(path) and rows[-1].values[0].strip() in ("Total", "TOTAL"):
        raise tables.fault(path, rows[-1].line, "this is a row of totals, not an example.")
    splitters = [_choose_splitter(path, rows, index, unit) for index in range(2)]
    pairs = {}
    for line, values in rows:
        cells = zip(columns, values, splitters, (None, blank), strict=True)
        try:
            pair = pairs[line] = Pair(*(_tokens(*cell) for cell in cells))
        except ValueError as error:
            raise tables.fault(path, line, str(error)) from error
        if blank is not None and len(pair.input) != len(pair.target):
            counts = f"{len(pair.input)} input tokens have {len(pair.target)} tags."
            raise tables.fault(path, line, counts)
        for tokens, splitter, own in zip(pair, splitters, spellings, strict=True):
            if splitter is _split_number and len(tokens) == 1:
                own.numbers.update(tokens)
            else:
                (own.list_items if splitter is _split_list else own.others).update(tokens)
    if unit == "words" and all(len(pair.input) == 1 for pair in pairs.values()):
        raise ConfigError(
            f"Every input in {path} is a single word. Put spaces between its tokens, or set "
            "unit='characters'."
        )
    return pairs


def held_out(given: Mapping[Split, list[Pair]]) -> dict[Split, list[Pair]]:
    """Takes each missing split out of the training rows. Equal inputs stay together."""
    marked = [(pair.fingerprint, pair) for pair in given[Split.TRAIN]]
    distinct = sorted({mark for mark, _ in marked})
    missing = [split for split in (Split.TEST, Split.VALIDATION) if split not in given]
    if len(distinct) <= len(missing):
        raise ConfigError(f"{len(distinct)} different inputs are too few to hold any out.")
    count = min(math.ceil(_HELD_OUT_SHARE * len(distinct)), _MOST_HELD_OUT)
    home = {mark: missing[n // count] for n, mark in enumerate(distinct[: count * len(missing)])}
    splits = {**given, **{split: [] for split in (Split.TRAIN, *missing)}}
    for mark, pair in marked:
        splits[home.get(mark, Split.TRAIN)].append(pair)
    return splits


def _choose_splitter(
    path: epath.Path, rows: Sequence[tables.Row], column: int, unit: Unit
) -> Callable[[str], Sequence[Any]]:
    def holds_for_most(predicate: Callable[[str], object]) -> bool:
        return 2 * sum(bool(predicate(str(x.values[column]).strip())) for x in rows) > len(rows)

    if unit == "words":
        if tables.is_csv(path) and holds_for_most(printed_lists.is_printed_list):
            return _split_list
        return _split_number if holds_for_most(_NUMBER.fullmatch) else str.split
    if not tables.is_csv(path):
        return _split_characters
    indented = [row.line for row in rows if row.values[column].startswith((" ", "\t"))]
    if 0 < len(indented) < len(rows):
        raise tables.fault(
            path,
            indented[0],
            "a cell starts with a space, which may be padding or a character. Remove it, or save "
            "the rows as JSON Lines, where every space counts.",
        )
    return lambda text: _split_characters(text.strip())


def _is_integer(text: str) -> bool:
    return text.removeprefix("-").isdecimal()


def _split_list(text: str) -> Sequence[Any]:
    return printed_lists.split_items(text.strip())


def _split_number(text: str) -> Sequence[Any]:
    if text.strip().casefold() in _MISSING:
        raise ValueError(f"it is {text.strip()}, in a column of numbers.")
    return unicodedata.normalize("NFKC", text).split()


def _split_characters(text: str) -> str:
    if _ROUNDED.fullmatch(text):
        raise ValueError(f"a spreadsheet has rounded it to {text}. Format the column as text.")
    return text


def _tokens(
    column: str, value: Any, split: Callable[[str], Sequence[Any]], null: str | None
) -> Tokens:
    try:
        if value is None:
            raise ValueError("it is null.")
        if not isinstance(value, list):
            if _SPREADSHEET_ERROR.fullmatch((text := _text(value, None)).strip()):
                raise ValueError(f"it is the spreadsheet error {text.strip()}.")
            value = split(text)
        if not value:
            raise ValueError("it is empty.")
        if len(value) > MAX_DIFFICULTY:
            raise ValueError(f"its {len(value)} tokens are past the limit of {MAX_DIFFICULTY}.")
        # Interned, so that a token costs one pointer.
        return tuple(sys.intern(_text(item, null)) for item in value)
    except ValueError as error:
        raise ValueError(f"cannot read {column!r}: {error}") from error


def _text(item: Any, null: str | None) -> str:
    if isinstance(item, str):
        return item if item.isascii() else unicodedata.normalize("NFC", item.translate(_INVISIBLE))
    if item is None and null is not None:
        return null
    if item is None:
        raise ValueError("it holds a null, which only a target with targets='tags' may.")
    if not isinstance(item, int | float):
        raise ValueError("it is nested. Give text, a number or a flat list of them.")
    if isinstance(item, float) and not math.isfinite(item):
        raise ValueError(f"it holds {item}.")
    return str(int(item) if isinstance(item, float) and item.is_integer() else item)
