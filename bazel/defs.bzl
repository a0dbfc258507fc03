"""Declaring the accelerators that a test needs."""

load("//bazel/private:accelerator_test.bzl", _accelerator_test = "accelerator_test")

accelerator_test = _accelerator_test
