"""The pictures of `hypdist plot`. They need matplotlib."""
