"""Building blocks of neural networks. The functions take Tensors or ndarrays."""

from parallel_ad.core.tensor import Parameter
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
from parallel_ad.nn.convolution import Conv1d, Conv2d, conv1d, conv2d
from parallel_ad.nn.embeddings import Embedding, EmbeddingBag, embedding, embedding_bag
from parallel_ad.nn.functional import attention, dropout
from parallel_ad.nn.group_normalization import GroupNorm, group_norm
from parallel_ad.nn.hooks import HookHandle
from parallel_ad.nn.layers import Dropout, Flatten, Identity, Linear
from parallel_ad.nn.losses import (
    BCELoss,
    BCEWithLogitsLoss,
    CrossEntropyLoss,
    MSELoss,
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    cross_entropy,
    mse_loss,
)
from parallel_ad.nn.module import Module
from parallel_ad.nn.multihead import MultiheadAttention
from parallel_ad.nn.normalization import (
    BatchNorm1d,
    BatchNorm2d,
    InstanceNorm1d,
    InstanceNorm2d,
    LayerNorm,
    RMSNorm,
    rms_norm,
)
from parallel_ad.nn.pooling import (
    AdaptiveAvgPool1d,
    AdaptiveAvgPool2d,
    AvgPool1d,
    AvgPool2d,
    MaxPool1d,
    MaxPool2d,
    avg_pool1d,
    avg_pool2d,
    max_pool1d,
    max_pool2d,
)
from parallel_ad.nn.recurrent import GRU, LSTM
from parallel_ad.nn.resampling import Upsample, interpolate
from parallel_ad.nn.state import Buffer, SkippedKeys
from parallel_ad.nn.transformer import (
    TransformerDecoder,
    TransformerDecoderLayer,
    TransformerEncoder,
    TransformerEncoderLayer,
)
from parallel_ad.nn.transposed import (
    ConvTranspose1d,
    ConvTranspose2d,
    conv_transpose1d,
    conv_transpose2d,
)
from parallel_ad.ops.activations import leaky_relu, relu, sigmoid
from parallel_ad.ops.matmul import linear
from parallel_ad.ops.normalization import layer_norm, log_softmax, softmax
from parallel_ad.public_names import publish
from parallel_ad.state.torch_layouts import ForeignSquare, ForeignState, TorchState

__all__ = [
    "GELU",
    "GRU",
    "LSTM",
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AvgPool1d",
    "AvgPool2d",
    "BCELoss",
    "BCEWithLogitsLoss",
    "BatchNorm1d",
    "BatchNorm2d",
    "Buffer",
    "Conv1d",
    "Conv2d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "CrossEntropyLoss",
    "Dropout",
    "Embedding",
    "EmbeddingBag",
    "Flatten",
    "ForeignSquare",
    "ForeignState",
    "GroupNorm",
    "HookHandle",
    "Identity",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "LogSoftmax",
    "MSELoss",
    "MaxPool1d",
    "MaxPool2d",
    "Module",
    "ModuleList",
    "MultiheadAttention",
    "Parameter",
    "RMSNorm",
    "ReLU",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "SkippedKeys",
    "Softmax",
    "Softplus",
    "Tanh",
    "TorchState",
    "TransformerDecoder",
    "TransformerDecoderLayer",
    "TransformerEncoder",
    "TransformerEncoderLayer",
    "Upsample",
    "amplified_sigmoid",
    "attention",
    "avg_pool1d",
    "avg_pool2d",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "conv1d",
    "conv2d",
    "conv_transpose1d",
    "conv_transpose2d",
    "cross_entropy",
    "dropout",
    "embedding",
    "embedding_bag",
    "gelu",
    "group_norm",
    "init",
    "interpolate",
    "layer_norm",
    "leaky_relu",
    "linear",
    "log_softmax",
    "max_pool1d",
    "max_pool2d",
    "mse_loss",
    "relu",
    "rms_norm",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "stretched_sigmoid",
]
publish(__name__)
