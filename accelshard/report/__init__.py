"""Turns a host's history into the figures, tables and timeline of `accelshard report`."""
