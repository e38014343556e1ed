"""A GPU that is not there, for the benchmark and the tests. The library itself never imports this."""
