"""The program that runs `control` against a real clock, store, node and socket."""
