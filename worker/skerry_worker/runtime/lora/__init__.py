"""Training part of a model: low-rank adapters, frozen weights, and the rows of new tokens."""
