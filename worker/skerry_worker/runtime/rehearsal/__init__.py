"""Runs the GPU code for a step on the meta device, which has shapes and no values."""
