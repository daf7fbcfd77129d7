"""The published figures: `throughput` beside a plain loop, and time to `accuracy`."""
