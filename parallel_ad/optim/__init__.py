"""Optimizers whose step is one atomic act, with PyTorch's defaults and trajectories."""

from parallel_ad.optim import lr_scheduler
from parallel_ad.optim.algorithms import SGD, Adam, AdamW, RMSprop
from parallel_ad.optim.optimizer import Optimizer

__all__ = ["SGD", "Adam", "AdamW", "Optimizer", "RMSprop", "lr_scheduler"]
