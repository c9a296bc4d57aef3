"""Collectives that count their bytes, and ways to run them beside the compute."""
