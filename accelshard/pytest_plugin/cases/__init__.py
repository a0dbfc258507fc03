"""What is known of a collected case: its names, its need, and which others it stays with."""
