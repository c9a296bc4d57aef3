"""Finds the files that a spec names, on disk, among the uploads, in S3 or on the Hub; and reads
them as bytes or as text."""
