"""Checks of a host and its workspace."""
