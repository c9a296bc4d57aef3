"""The distributed optimizer: AdamW on flat buckets, sharded by block."""
