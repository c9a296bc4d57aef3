"""The control plane: REST API, store, planner, scheduler and Ray cluster."""
