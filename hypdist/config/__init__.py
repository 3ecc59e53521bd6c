"""Turns a user's options into a training job.

`settings` declares the options as the flat `Config`, and `files` reads them from TOML. `resolution` chooses
those left open and makes the `RunSpec`: all that a run's result depends on. `jobs` adds the training rows.
"""
