"""The base of every config: a frozen dataclass that checks its fields when it is made."""

import collections.abc
import dataclasses
import difflib
import functools
import hashlib
import json
import math
import numbers
import os
import types
import typing
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self


class ConfigError(ValueError):
    """Something that the user asked for is not valid. The message says what and why."""


class StorageError(OSError):
    """A sweep's folder cannot be written, so no run can go on."""

    def __init__(self, path: object, cause: object) -> None:
        super().__init__(f"Could not write {path}: {str(cause)[:500]}")


@dataclasses.dataclass(frozen=True)
class Range:
    text: str
    holds: collections.abc.Callable[[float], bool]


Count = Annotated[int, Range("at least 1", lambda x: x >= 1)]
Natural = Annotated[int, Range("at least 0", lambda x: x >= 0)]
Positive = Annotated[float, Range("above 0", lambda x: x > 0)]
NonNegative = Annotated[float, Range("at least 0", lambda x: x >= 0)]
Share = Annotated[float, Range("from 0 to 1", lambda x: 0 <= x <= 1)]


def unknown(kind: str, name: object, valid: Iterable[object]) -> ConfigError:
    names = sorted(map(str, valid))
    nearest = difflib.get_close_matches(str(name), names, n=1, cutoff=0)
    hint = f" Did you mean {nearest[0]!r}? Valid: {', '.join(names)}." if nearest else ""
    return ConfigError(f"Unknown {kind} {name!r}.{hint}")


def added[T](default: T) -> T:
    """A field that is newer than stored sweeps. Its default leaves their cells' ids as they are."""
    return dataclasses.field(default=default, metadata={"added": True})


class _CheckedNames(type):
    def __call__(cls, *args: Any, **options: Any) -> Any:
        for name in options.keys() - field_types(cls).keys():
            raise unknown(f"{cls.__name__} option", name, field_types(cls))
        return super().__call__(*args, **options)


@dataclasses.dataclass(frozen=True)
class Options(metaclass=_CheckedNames):
    """Holds each field to its annotation. Lists become tuples, so that configs can be hashed."""

    def __post_init__(self) -> None:
        for name, kind in field_types(type(self)).items():
            value = _conform(getattr(self, name), kind, f"{type(self).__name__}.{name}")
            object.__setattr__(self, name, value)

    def override(self, path: str, value: object) -> Self:
        """A copy with one option changed. `path` is dotted, as in `train.steps`."""
        return _override(self, path.split("."), value)


@dataclasses.dataclass(frozen=True)
class NamedOptions(Options):
    """A family of configs, such as the tasks. A member's name stands for its defaults."""

    family: ClassVar[str]
    name: ClassVar[str]

    @classmethod
    def members(cls) -> dict[str, type[Self]]:
        """Every subclass with a name, users' own included."""
        found = {cls.name: cls} if "name" in vars(cls) else {}
        for subclass in cls.__subclasses__():
            found |= subclass.members()
        return found

    @classmethod
    def named(cls, name: str) -> Self:
        if name not in cls.members():
            raise unknown(cls.family, name, cls.members())
        return cls.members()[name]()


@functools.cache
def field_types(cls: type) -> dict[str, Any]:
    hints = typing.get_type_hints(cls, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}


def describe(value: Any) -> Any:
    """A config as JSON data."""
    if isinstance(value, Options):
        fields = {
            field.name: describe(getattr(value, field.name))
            for field in dataclasses.fields(value)
            if not (field.metadata.get("added") and getattr(value, field.name) == field.default)
        }
        return {"class": type(value).__name__} | fields
    if isinstance(value, Mapping):
        return {key: describe(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [describe(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None or isinstance(value, str | int | float):
        return value
    raise ConfigError(
        f"An option must be a number, text, a path or a tuple of them; got {value!r}."
    )


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _override(node: Any, path: list[str], value: object) -> Any:
    if not path:
        return _select(node, value)
    name, *rest = path
    if isinstance(node, Options):
        if name not in field_types(type(node)):
            raise unknown(f"{type(node).__name__} option", name, field_types(type(node)))
        return dataclasses.replace(node, **{name: _override(getattr(node, name), rest, value)})
    if isinstance(node, Mapping):
        if name not in node:
            raise unknown("name", name, node)
        return {**node, name: _override(node[name], rest, value)}
    if isinstance(node, tuple):
        # An item goes by its name if it has one, and by its index.
        names = [getattr(item, "name", str(index)) for index, item in enumerate(node)]
        chosen = [name in (own, str(index)) for index, own in enumerate(names)]
        if any(chosen):
            pairs = zip(node, chosen, strict=True)
            return tuple(_override(item, rest, value) if hit else item for item, hit in pairs)
        # An option's name sets it in every item.
        options = [set(field_types(type(x))) if isinstance(x, Options) else set() for x in node]
        shared = set.intersection(*options) if options else set()
        if name in shared:
            return tuple(_override(item, path, value) for item in node)
        raise unknown("name or option", name, {*names, *shared})
    raise ConfigError(f"{node!r} has no option {name!r}.")


def _select(old: Any, new: Any) -> Any:
    """Names given for a collection pick its present items, with their options."""
    names = new if isinstance(new, tuple | list) else (new,)
    if not all(isinstance(name, str) for name in names):
        return new
    if isinstance(old, Mapping):
        for name in set(names) - old.keys():
            raise unknown("name", name, old)
        return {name: old[name] for name in names}
    if isinstance(old, tuple):
        present = {getattr(item, "name", None): item for item in old}
        return tuple(present.get(name, name) for name in names)
    return new


def _conform(value: Any, kind: Any, where: str) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is Annotated:
        value = _conform(value, arguments[0], where)
        for bound in arguments[1:]:
            if isinstance(bound, Range) and not bound.holds(value):
                raise ConfigError(f"{where} must be {bound.text}; got {value!r}.")
        return value
    if origin in (typing.Union, types.UnionType):
        errors = []
        for alternative in arguments:
            try:
                return _conform(value, alternative, where)
            except ConfigError as error:
                errors.append(error)
        raise errors[0]
    if origin is Literal:
        if value not in arguments:
            raise unknown(f"value of {where}:", value, arguments)
        return value
    if origin is tuple and arguments[-1] is Ellipsis:
        # One value stands for a tuple of it, so that `--config.seeds=0` works.
        items = value if isinstance(value, tuple | list | range) else (value,)
        return tuple(_conform(item, arguments[0], where) for item in items)
    if origin is Mapping and isinstance(value, Mapping):
        return {
            _conform(key, arguments[0], where): _conform(item, arguments[1], f"{where}.{key}")
            for key, item in value.items()
        }
    if isinstance(value, str) and hasattr(kind, "named"):
        return kind.named(value)
    if kind in (int, float):
        number = numbers.Integral if kind is int else numbers.Real
        if isinstance(value, number) and not isinstance(value, bool) and math.isfinite(value):
            return kind(value)
    elif not isinstance(cls := origin or kind, type) or cls is Any or isinstance(value, cls):
        return value
    raise ConfigError(f"{where} must be of type {(origin or kind).__name__}; got {value!r}.")
