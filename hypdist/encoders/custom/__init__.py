"""An encoder that the user passes to `train`, or names as module:factory."""
