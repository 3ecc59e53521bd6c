"""Benchmarks, and the reference that they and the tests check against."""
