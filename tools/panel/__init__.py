"""The default settings on tasks of many kinds, beside peers. docs/choosing.md has the method and results."""
