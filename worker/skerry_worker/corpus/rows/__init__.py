"""A file's bytes to text, and that to rows."""
