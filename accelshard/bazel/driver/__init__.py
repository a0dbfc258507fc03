"""`accelshard bazel test`, which runs a whole suite in one invocation. `run` has its steps."""
