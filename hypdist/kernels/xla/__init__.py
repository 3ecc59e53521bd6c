"""The backend that runs everywhere: plain array operations, which XLA fuses as it can."""
