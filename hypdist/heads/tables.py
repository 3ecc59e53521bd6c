"""What a head of your own passes to `class_param`."""

from hypdist.sharding.draws import Draw

__all__ = ["Draw"]
