"""From rows to the head's input. Each kind of encoder is one package, behind the interface of `spec.py`."""
