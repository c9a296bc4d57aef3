"""What each rank runs. It needs no Ray."""
