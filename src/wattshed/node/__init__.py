"""One machine: its agent, and the supervisors that own its jobs."""
