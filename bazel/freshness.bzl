"""The aspects that the generated configs name."""

load("@accelshard_checks//:freshness.bzl", _cpu = "cpu", _mixed_gpu = "mixed_gpu", _multi_gpu = "multi_gpu", _single_gpu = "single_gpu")

cpu = _cpu
mixed_gpu = _mixed_gpu
multi_gpu = _multi_gpu
single_gpu = _single_gpu
