"""A short stand-in for a set of lines, by which processes compare what they collected."""

import hashlib


def digest(lines: list[str]) -> str:
    return hashlib.sha256(ascii(sorted(lines)).encode()).hexdigest()
