"""The report of a model's errors: one page, and two tables beside it."""
