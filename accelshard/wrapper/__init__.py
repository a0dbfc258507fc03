"""Runs one test under a lease: its settings, its environment and its supervision."""
