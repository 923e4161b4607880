"""Building blocks of neural networks. The functions take Tensors or ndarrays."""

from parallel_ad.nn.functional import attention, dropout
from parallel_ad.ops.activations import leaky_relu, relu, sigmoid
from parallel_ad.ops.matmul import linear
from parallel_ad.ops.normalization import layer_norm, log_softmax, softmax

__all__ = [
    "attention",
    "dropout",
    "layer_norm",
    "leaky_relu",
    "linear",
    "log_softmax",
    "relu",
    "sigmoid",
    "softmax",
]
