"""The table of commands. A command's module is imported only when the command runs.

Each entry names a function `(parser) -> None` that adds the command's arguments and an example,
and sets `run`, a function from the parsed arguments to the exit status.
"""

# name: ("module:function" in this package, one line of help)
COMMANDS: dict[str, tuple[str, str]] = {}
