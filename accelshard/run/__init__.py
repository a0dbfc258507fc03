"""One test under a lease: its settings, its environment, its supervision, and shards."""
