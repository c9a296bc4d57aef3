"""What training lowers. A loss is one file here, which `training/assembly.py` chooses."""
