"""What the tests share: a pretend host, stand-in drivers, and a real Bazel."""
