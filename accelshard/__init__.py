"""Lease each test a share of a host's accelerators."""

__version__ = "0.1.0"

# Where the wrapper finds its dependencies. Inside pytest, sys.path is the test's instead.
library_path: tuple[str, ...] = ()
