"""Immutable records with a one-line ASCII form.

They stand in for dataclasses and json, which together take longer to import than Python takes
to start. A line is `name=value;name=item,item`. Readers skip fields that they do not know, so
a later release can add some.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from typing_extensions import Self, dataclass_transform
else:

    def dataclass_transform(**_):
        return lambda cls: cls


@dataclass_transform(kw_only_default=True)
class Record:
    """Each field has a default, which gives its type: a scalar, or a tuple or dict of text."""

    def __init__(self, **fields: object) -> None:
        vars(self).update(fields)

    def _fields(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in type(self).__annotations__}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self._fields() == other._fields()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({vars(self)})"

    def replace(self, **fields: object) -> Self:
        return type(self)(**(vars(self) | fields))

    def encode(self) -> str:
        return ";".join(f"{name}={_encode(value)}" for name, value in vars(self).items())

    @classmethod
    def decode(cls, line: str) -> Self:
        """Raises ValueError for text that `encode` cannot have written."""
        fields = {}
        known = cls.__annotations__
        for field in line.split(";") if line else ():
            name, text = field.split("=", 1)
            if name in known:
                fields[name] = _decode(type(getattr(cls, name)), text)
        return cls(**fields)


def _encode(value: object) -> str:
    if isinstance(value, dict):
        value = tuple(f"{key}={item}" for key, item in value.items())
    if isinstance(value, tuple):
        return ",".join(map(_encode, value))
    escaped = str(value).encode("unicode_escape").decode()
    return escaped.replace(",", r"\x2c").replace(";", r"\x3b")


def _decode(kind: type, text: str) -> Any:
    if kind is str:
        return text.encode("ascii").decode("unicode_escape") if "\\" in text else text
    if kind is bool:
        return text == "True"
    if kind in (tuple, dict):
        items = [_decode(str, item) for item in text.split(",") if item]
        return tuple(items) if kind is tuple else dict(item.split("=", 1) for item in items)
    return kind(text)
