"""Every use of what a library keeps private. Check these first when one is upgraded."""
