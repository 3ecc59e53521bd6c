"""The model's spec, and the module that is built from it."""
