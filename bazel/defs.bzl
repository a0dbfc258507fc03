"""Declaring the accelerators that a test needs."""

load("//bazel/private:accelerator_test.bzl", _accelerator_test = "accelerator_test")
load("//bazel/private:need.bzl", _accelerator_attrs = "accelerator_attrs")

accelerator_attrs = _accelerator_attrs
accelerator_test = _accelerator_test
