"""Cases that use one GPU."""

import framework
import pytest


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int8"])
@pytest.mark.parametrize("layer", ["attention", "conv", "dense", "embedding", "norm", "pool"])
def test_layer(layer, dtype):
    framework.run_kernel(f"{layer}_{dtype}")
