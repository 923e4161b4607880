"""Building blocks of neural networks. The functions take Tensors or ndarrays."""

from parallel_ad.graph.tensor import Parameter
from parallel_ad.nn import init
from parallel_ad.nn.activations import (
    GELU,
    LeakyReLU,
    LogSoftmax,
    ReLU,
    Sigmoid,
    SiLU,
    Softmax,
    Softplus,
    Tanh,
    amplified_sigmoid,
    gelu,
    silu,
    softplus,
    stretched_sigmoid,
)
from parallel_ad.nn.containers import ModuleList, Sequential
from parallel_ad.nn.functional import attention, dropout
from parallel_ad.nn.layers import Linear
from parallel_ad.nn.module import Module
from parallel_ad.nn.state import Buffer
from parallel_ad.ops.activations import leaky_relu, relu, sigmoid
from parallel_ad.ops.matmul import linear
from parallel_ad.ops.normalization import layer_norm, log_softmax, softmax

__all__ = [
    "GELU",
    "Buffer",
    "LeakyReLU",
    "Linear",
    "LogSoftmax",
    "Module",
    "ModuleList",
    "Parameter",
    "ReLU",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Softplus",
    "Tanh",
    "amplified_sigmoid",
    "attention",
    "dropout",
    "gelu",
    "init",
    "layer_norm",
    "leaky_relu",
    "linear",
    "log_softmax",
    "relu",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "stretched_sigmoid",
]
