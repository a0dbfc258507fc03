"""What shards leave behind, and how each kind of it becomes one file."""
