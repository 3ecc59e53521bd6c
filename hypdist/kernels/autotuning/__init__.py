"""How `implementation="auto"` picks a backend and a tile: it times a few on the device, and remembers."""
