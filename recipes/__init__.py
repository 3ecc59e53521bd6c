"""Runnable scripts: each prepares a data set, and trains on it."""
