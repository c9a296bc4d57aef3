"""Checkpoints that any layout can read, and that a rank can write with no other rank alive."""
