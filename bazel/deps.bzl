"""For workspaces that use WORKSPACE rather than bzlmod."""

load("//bazel/private:wheels.bzl", "wheels")

def accelshard_dependencies():
    """Declares the Python packages that `--run_under=@accelshard` needs."""
    if not native.existing_rule("accelshard_wheels"):
        wheels(name = "accelshard_wheels")
