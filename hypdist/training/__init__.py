"""The trainer, and the classifiers that it leaves in a run folder."""

from hypdist.training.config import Config
from hypdist.training.inference import load
from hypdist.training.loop import train

__all__ = ["Config", "load", "train"]
