"""Loads the plugin into a Python that accelshard is not installed in.

The wrapper puts this folder on PYTHONPATH, where pytest finds its entry point. That has the same
name as the installed one, so pytest loads only one of the two. Every pytest under Bazel imports
this file, so even Python 2 must be able to parse it.
"""

import sys

if sys.version_info >= (3, 10):  # noqa: UP036 (this is the test's Python, which may be older)
    import importlib.util
    from pathlib import Path

    if "accelshard" not in sys.modules:
        # By location: the packages installed beside accelshard must stay out of the test's sight.
        spec = importlib.util.spec_from_file_location(
            "accelshard", Path(__file__).parents[2] / "__init__.py"
        )
        assert spec
        assert spec.loader
        sys.modules["accelshard"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["accelshard"])
    pytest_plugins = ["accelshard.pytest_plugin"]
else:
    sys.stderr.write("accelshard: the pytest plugin needs Python 3.10 or later, and is off\n")
