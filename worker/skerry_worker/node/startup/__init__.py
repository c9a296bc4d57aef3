"""Cheaper starts for Ray's own processes, on a node that Skerry starts. See `ray_private.py`."""
