"""Starts and watches processes: the Ray actors, the fork server and the preflight."""
