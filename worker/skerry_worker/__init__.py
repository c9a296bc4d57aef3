"""What runs on the nodes: the Ray actors and the training runtime."""
