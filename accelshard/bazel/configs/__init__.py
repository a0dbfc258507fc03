"""The generated bazelrc, by which plain `bazel test` uses accelshard."""
