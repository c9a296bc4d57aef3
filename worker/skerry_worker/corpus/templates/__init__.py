"""Chats to examples, through the model's template."""
