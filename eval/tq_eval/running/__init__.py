"""Running a model against each method's cache, and keeping the results."""
