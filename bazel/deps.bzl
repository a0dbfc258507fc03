"""For workspaces that use WORKSPACE rather than bzlmod."""

load("//bazel/private:checks.bzl", "checks")
load("//bazel/private:wheels.bzl", "wheels")

def accelshard_dependencies():
    """Declares the repositories that `--run_under=@accelshard` and the generated configs need."""
    if not native.existing_rule("accelshard_wheels"):
        wheels(name = "accelshard_wheels")
    if not native.existing_rule("accelshard_checks"):
        checks(name = "accelshard_checks")
