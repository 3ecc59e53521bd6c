"""From specs and batches to checkpoints."""
