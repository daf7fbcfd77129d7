"""The same `control` and planner as the daemon's, on virtual nodes and a virtual clock."""
