"""Optimizers whose step is one atomic act, with PyTorch's defaults and trajectories."""

from parallel_ad.optim import lr_scheduler
from parallel_ad.optim.algorithms import SGD, Adagrad, Adam, AdamW, RMSprop, SparseAdam
from parallel_ad.optim.groups import Group
from parallel_ad.optim.optimizer import Optimizer
from parallel_ad.public_names import publish

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Group",
    "Optimizer",
    "RMSprop",
    "SparseAdam",
    "lr_scheduler",
]
publish(__name__)
