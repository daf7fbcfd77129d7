"""The figures of docs/train.md: `throughput` beside a plain loop, and time to `accuracy`."""
