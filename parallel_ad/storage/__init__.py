"""Arrays and checkpoints in safetensors files."""

from parallel_ad.storage.checkpoints import load_checkpoint, save_checkpoint
from parallel_ad.storage.files import load, save

__all__ = ["load", "load_checkpoint", "save", "save_checkpoint"]
