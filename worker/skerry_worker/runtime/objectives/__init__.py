"""What training lowers. A loss is one file here, chosen by the trainer's `build_objective`."""
