"""Bazel's scrubbing rules, by which a salt is added to the cache keys of chosen tests.

Bazel applies only the last rule that matches an action. So each of the user's rules is repeated
after ours, narrowed to our tests and with both salts. The file is in protobuf's text format, where
adjacent strings are joined, so the user's strings are carried over just as they were written.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator

# Each field's name and value, which is a message or else its text as written.
Message = list[tuple[str, "str | Message"]]

_STRING = r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'"""
_TOKEN = re.compile(rf"#.*|{_STRING}|[\w.+-]+|[][{{}}<>,]")  # colons and semicolons say nothing
_MNEMONIC = "TestRunner"


def with_salts(users: str, salts: dict[str, str]) -> str:
    """Give the `users` rules, which Bazel has found valid, and `salts` by a regex of labels."""
    tokens = [token for token in _TOKEN.findall(users) if token[0] != "#"]
    theirs = [rule for _, rule in _message(tokens[::-1]) if not isinstance(rule, str)]
    ours = [_salted(rule, *each) for each in salts.items() for rule in [[], *theirs]]
    return "".join(_text([("rules", rule)]) + "\n" for rule in [*theirs, *ours])


def any_of(labels: list[str]) -> str:
    """Give a Java regex for any of the labels, in Latin-1 too, as some Bazels hold UTF-8 so."""
    bare = [label.lstrip("@") for label in labels]
    spellings = dict.fromkeys([*bare, *(label.encode().decode("latin-1") for label in bare)])
    escaped = (re.sub(r"[^A-Za-z0-9/:_]", _code_point, spelling) for spelling in spellings)
    return f"@*(?:{'|'.join(escaped)})"


def _code_point(character: re.Match[str]) -> str:
    return f"\\x{{{ord(character[0]):x}}}"


def _salted(rule: Message, labels: str, salt: str) -> Message:
    matcher, transform = _part(rule, "matcher"), _part(rule, "transform")
    for name, regex in (("label", labels), ("mnemonic", _MNEMONIC)):
        users = _string(matcher, name)
        lookahead = f'"(?=(?:" {users} ")$)" ' if users else ""
        matcher = _with(matcher, name, lookahead + json.dumps(regex))
    both = f"{_string(transform, 'salt')} {json.dumps(f' {salt}')}"
    return [("matcher", matcher), ("transform", _with(transform, "salt", both))]


def _part(message: Message, name: str) -> Message:
    parts = [value for key, value in message if key == name and not isinstance(value, str)]
    return [field for part in parts for field in part]


def _string(message: Message, name: str) -> str:
    """Give a string field as written, or "" if it is missing or empty."""
    written = str(dict(message).get(name, ""))
    return written if any(part[1:-1] for part in re.findall(_STRING, written)) else ""


def _with(message: Message, name: str, written: str) -> Message:
    return [*(field for field in message if field[0] != name), (name, written)]


def _text(message: Message) -> str:
    return " ".join(
        f"{name}: {value}" if isinstance(value, str) else f"{name} {{ {_text(value)} }}"
        for name, value in message
    )


def _message(stack: list[str]) -> Message:
    """Read fields up to a closing bracket. The next token is the last in `stack`."""
    fields: Message = []
    while stack and (name := stack.pop()) not in "}>":
        if name != ",":
            fields += [(name, value) for value in _values(stack)]
    return fields


def _values(stack: list[str]) -> Iterator[str | Message]:
    token = stack.pop()
    if token == "[":
        while stack[-1] != "]":
            yield from _values(stack)
            if stack[-1] == ",":
                stack.pop()
        stack.pop()
    elif token in "{<":
        yield _message(stack)
    else:
        while token[0] in "\"'" and stack and stack[-1][0] in "\"'":
            token += f" {stack.pop()}"
        yield token
