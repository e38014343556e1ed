"""One module a command, with its `ABOUT`, `add_arguments` and `run`.

Each imports what it needs inside `run`, so that `--help` is quick, and `demo` and `bench` need no extras.
"""
