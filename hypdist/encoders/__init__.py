"""One file for each kind of encoder, with its spec."""
