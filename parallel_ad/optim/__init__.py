"""Optimizers whose step is one atomic act, with PyTorch's defaults and trajectories."""

from parallel_ad.optim import lr_scheduler
from parallel_ad.optim.algorithms import SGD, Adagrad, Adam, AdamW, RMSprop, SparseAdam
from parallel_ad.optim.optimizer import Optimizer

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "Optimizer", "RMSprop", "SparseAdam", "lr_scheduler"]
