"""Lease each test a share of a host's accelerators.

PYTEST_DONT_REWRITE: or `-p accelshard` warns where the plugin is also named by its module.
"""

__version__ = "0.3.0"  # stated nowhere else: see docs/contributing.md

# The wrapper's Python, and where it finds its packages. Inside pytest, sys has the test's instead.
interpreter = ""
library_path: tuple[str, ...] = ()
