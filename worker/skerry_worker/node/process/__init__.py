"""Warm processes: a server imports the runtime once, and forks a child for each task."""
