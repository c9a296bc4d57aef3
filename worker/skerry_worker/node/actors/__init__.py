"""The worker's Ray actors. None imports torch: the runtime runs in their forked children."""
