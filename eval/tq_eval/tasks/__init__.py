"""One folder a task, with its `command`, its `measure` and, if it keeps results, its `report`.

A command imports what it needs inside `run`, so that `--help` is quick, and `demo` and `bench` need no extras.
"""
