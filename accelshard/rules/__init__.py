"""A project's needs and exclusions: the file, and their form for each test framework."""
