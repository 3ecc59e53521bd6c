"""The back end that runs everywhere: plain array operations, which XLA fuses as it can."""
