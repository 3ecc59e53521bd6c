"""How `implementation="auto"` picks a back end and a tile: it times a few on the device, and remembers."""
