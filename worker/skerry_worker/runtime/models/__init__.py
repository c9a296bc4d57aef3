"""Stock Hugging Face models, split from outside."""
