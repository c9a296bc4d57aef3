"""What a row means: a text, a prompt with its answer, or a chat."""
