"""Immutable records with a one-line ASCII form.

They stand in for dataclasses and json, which together take longer to import than Python takes
to start. A line is `name=value;name=item,item`. Readers skip fields that they do not know, so
a later release can add some.
"""

from __future__ import annotations

import codecs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from typing_extensions import Self, dataclass_transform
else:

    def dataclass_transform(**_):
        return lambda cls: cls


@dataclass_transform(kw_only_default=True, frozen_default=True)
class Record:
    """A record whose fields all have defaults. A stored one has only the types in `_DECODERS`."""

    KIND = ""  # for a record that is an entry of a journal, the first word of its line

    def __init__(self, **fields: object) -> None:
        known = type(self).__annotations__.keys()
        if not fields.keys() <= known:
            raise TypeError(f"{type(self).__name__} has no field {min(fields.keys() - known)}")
        vars(self).update(fields)

    def __setattr__(self, name: str, value: object = None) -> None:
        raise AttributeError(f"a {type(self).__name__} cannot be changed; use replace({name}=...)")

    __delattr__ = __setattr__

    def _values(self) -> tuple[object, ...]:
        return tuple(getattr(self, name) for name in type(self).__annotations__)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self._values() == other._values()

    def __hash__(self) -> int:
        return hash(self._values())

    def __repr__(self) -> str:
        return f"{type(self).__name__}({vars(self)})"

    def replace(self, **fields: object) -> Self:
        return type(self)(**(vars(self) | fields))

    def encode(self) -> str:
        given = [(name, value) for name, value in vars(self).items() if value is not None]
        return ";".join(f"{name}={_encode(value)}" for name, value in given)

    @classmethod
    def decode(cls, line: str) -> Self:
        """Parse a record's line. Raise ValueError for text that `encode` cannot have written."""
        record = cls.__new__(cls)
        if not line:
            return record
        fields, types = vars(record), cls.__annotations__
        for field in line.split(";"):
            name, text = field.split("=", 1)
            if name in types:
                fields[name] = _DECODERS[types[name]](text)
        return record


def _encode(value: object) -> str:
    if isinstance(value, dict):
        value = tuple(f"{key}={item}" for key, item in value.items())
    if isinstance(value, tuple):
        return ",".join(map(_encode, value))
    if not isinstance(value, str):
        return str(value)
    escaped = codecs.unicode_escape_encode(value)[0].decode()
    return escaped.replace(",", r"\x2c").replace(";", r"\x3b")


def _text(text: str) -> str:
    return codecs.unicode_escape_decode(text.encode("ascii"))[0] if "\\" in text else text


def _texts(text: str) -> tuple[str, ...]:
    return tuple(map(_text, filter(None, text.split(","))))


def _pairs(text: str) -> list[list[str]]:
    return [item.split("=", 1) for item in map(_text, text.split(",")) if item]


# Keyed by annotation, which is text in a module that imports `annotations` from `__future__`.
_DECODERS: dict[str, Callable[[str], object]] = {
    "str": _text,
    "int": int,
    "int | None": int,
    "float": float,
    "bool": lambda text: text == "True",
    "bool | None": lambda text: text == "True",
    "tuple[str, ...]": _texts,
    "dict[str, str]": lambda text: dict(_pairs(text)),
    "dict[str, int]": lambda text: {key: int(number) for key, number in _pairs(text)},
}
