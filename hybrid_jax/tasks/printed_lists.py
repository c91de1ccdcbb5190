"""Lists and arrays in the form in which pandas prints them into a CSV cell."""

import ast
import re

_STRING = r"""'(?:\\.|[^'])*+'|"(?:\\.|[^"])*+\""""
# NumPy separates items by spaces, so the whole is not a Python literal. Each item is one.
_ITEM = re.compile(rf"np\.\w+\((?:{_STRING}|[^()]*)\)|{_STRING}|[^\s,]+")
_NUMPY_SCALAR = re.compile(r"(?:np\.\w+\((?P<argument>.*)\)|np\.(?P<boolean>True|False)_)")
_MISSING_VALUES = ("None", "null", "nan", "NaN", "<NA>", "np.float64(nan)", "np.float32(nan)")


def is_printed_list(text: str) -> bool:
    """False for a nested list, and for words between brackets, such as `[ MAX 0 1 ]`."""
    if not (text.startswith("[") and text.endswith("]")):
        return False
    unquoted = [x for x in _ITEM.findall(text[1:-1]) if not re.search("['\"]", x)]
    if any("[" in item or "]" in item for item in unquoted):
        return False
    if "," in text or "'" in text:
        return text[1] != " " or text[-2] != " " or " , " not in text
    if text[1] == " " and text[-2] == " " and "." not in text:  # NumPy pads only floats so.
        return False
    return len(unquoted) == 1 or all(_is_literal(item) for item in unquoted)


def split_items(text: str) -> list[str | None]:
    """Returns strings without quotes, other items as written, and `None` for a missing one."""
    if not is_printed_list(text):
        raise ValueError("it is not a flat list, as those of the other rows are.")
    items: list[str | None] = []
    for item in _ITEM.findall(text[1:-1]):
        if item == "...":
            raise ValueError("NumPy has left out a part of it. Save lists, not arrays.")
        try:
            items.append(None if item in _MISSING_VALUES else _unquote(item))
        except SyntaxError as error:
            raise ValueError("a quote in its list is not closed.") from error
    return items


def evaluate_item(item: str) -> object:
    """Returns the value of a number or a NumPy scalar, such as `np.int64(-100)`, or else `item`."""
    scalar = _NUMPY_SCALAR.fullmatch(item)
    try:
        value = ast.literal_eval(scalar["argument"] or scalar["boolean"] if scalar else item)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return item
    return value if isinstance(value, int | float) or (scalar and isinstance(value, str)) else item


def _unquote(item: str) -> str:
    return ast.literal_eval(item) if item[0] in "'\"" else item


def _is_literal(item: str) -> bool:
    constants = (*_MISSING_VALUES, "...", "True", "False", "inf", "-inf")
    return item in constants or item.lstrip("-")[:1].isdigit()
