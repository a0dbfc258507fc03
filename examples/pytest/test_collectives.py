"""Cases that skip themselves unless they see enough GPUs."""

import framework
import pytest


@pytest.mark.skipif(framework.device_count() < 2, reason="needs 2 GPUs")
def test_all_reduce():
    framework.run_kernel("all_reduce", devices=2)


def test_all_gather():
    if framework.device_count() < 2:
        pytest.skip("needs 2 GPUs")
    framework.run_kernel("all_gather", devices=2)
