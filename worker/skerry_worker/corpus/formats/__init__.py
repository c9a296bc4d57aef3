"""A file's documents, whether it is text, JSON, a table or Parquet; and where it can be split."""
