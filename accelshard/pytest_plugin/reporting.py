"""Our errors, shown as pytest shows its own: one line and no traceback."""

from collections.abc import Iterator
from contextlib import contextmanager

import pytest

from accelshard.errors import Error


@contextmanager
def reported() -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise pytest.UsageError(f"accelshard: {error}") from None
