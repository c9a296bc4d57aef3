"""Tokens packed into samples, their cache, and the order in which ranks read them."""
