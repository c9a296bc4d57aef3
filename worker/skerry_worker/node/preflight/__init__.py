"""Proves that nodes can train together, and measures how fast they compute and communicate."""
