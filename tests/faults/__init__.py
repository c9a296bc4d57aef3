"""A package, so that its files share one rig."""
