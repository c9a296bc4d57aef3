"""Skerry: train language models across network blocks."""
