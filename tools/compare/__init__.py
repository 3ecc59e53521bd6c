"""Compares the heads on ICD-10-CM and WordNet. docs/choosing.md has the method and the results."""
