"""What Bazel must be told before it starts: filters, configs, and the one-command driver."""
