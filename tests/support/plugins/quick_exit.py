"""A plugin for the pytests that tests start. It saves a fifth of their time.

They live too briefly to gain from collecting garbage, or from freeing every object at exit.
"""

import atexit
import gc
import os
import sys

import pytest

gc.disable()
gc.freeze()  # pytest collects by hand too
_status = []


@atexit.register  # now, so that a suite's own handlers run before it
def _exit():
    if _status:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(_status[-1])


@pytest.hookimpl(trylast=True)
def pytest_sessionstart():
    gc.freeze()  # the plugins that have loaded since


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_cmdline_main(config):
    result = yield
    if hasattr(config, "workerinput"):
        _status.append(0)  # whatever its pytest gave
    elif os.path.basename(sys.argv[0]) == "pytest" and not result.excinfo:
        _status.append(int(result.get_result() or 0))
