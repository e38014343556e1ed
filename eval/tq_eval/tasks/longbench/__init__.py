"""LongBench-E."""
