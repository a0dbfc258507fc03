"""Splits cases into shards, and runs the shards of one program."""
