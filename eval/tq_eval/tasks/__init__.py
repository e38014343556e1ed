"""One module a task. Each checks all its input first, and returns the run it filled."""
