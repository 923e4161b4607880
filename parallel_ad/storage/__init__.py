"""Arrays and checkpoints in safetensors files, and batches of data."""

from parallel_ad.storage.checkpoints import load_checkpoint, save_checkpoint
from parallel_ad.storage.files import load, save
from parallel_ad.storage.loader import DataLoader

__all__ = ["DataLoader", "load", "load_checkpoint", "save", "save_checkpoint"]
