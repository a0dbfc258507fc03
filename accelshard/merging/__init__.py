"""Merges the report files that shards leave, with one module for each format."""
