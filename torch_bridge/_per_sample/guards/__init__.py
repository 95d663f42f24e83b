"""Watches a loss while it runs: what it changes, what it reads, and what it keeps."""
