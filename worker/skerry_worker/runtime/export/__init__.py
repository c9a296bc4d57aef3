"""The parts of an export: its tensors, its config and its other files."""
