"""Rules that more than one process follows."""
