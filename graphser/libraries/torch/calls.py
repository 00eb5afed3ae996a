"""How to read the constructor call off each module of torch.nn.

These are assembled on purpose: the classes whose constructor warns that they are deprecated,
`DataParallel`, whose constructor moves its module to a GPU, and the parametrizations whose
constructor computes with the weight.
"""

from collections import OrderedDict
from typing import Any

from torch import nn
from torch.nn.modules import linear
from torch.nn.utils import parametrizations

from graphser.libraries.torch.signatures import DEFAULT, Reader, at, has, held, of, present, reads
from graphser.rules import Call, infers


def _nn(names: str) -> list[type]:
    """Classes of torch.nn, in which `#` stands for each of 1d, 2d and 3d."""
    each = {name.replace("#", f"{rank}d") for name in names.split() for rank in (1, 2, 3)}
    return present(nn, " ".join(each))


def _per_axis(name: str, default: int) -> Reader:
    """Read a setting that the constructor repeats for each axis."""

    def read(module: nn.Module) -> Any:
        value = vars(module)[name]
        return DEFAULT if type(value) is tuple and value.count(default) == len(value) else value

    return read


def _unless_equal(name: str, other: str) -> Reader:
    """Read a setting that defaults to another one."""
    return lambda module: DEFAULT if held(module, name) == held(module, other) else held(module, name)


_bias = has("bias")

# Layers that keep every argument under its own name.
reads(
    _nn("""
    Module Identity Flatten Unflatten Fold Unfold PixelShuffle PixelUnshuffle ChannelShuffle
    CELU ELU GELU GLU Hardshrink Hardsigmoid Hardswish LeakyReLU LogSigmoid LogSoftmax Mish PReLU RReLU
    ReLU ReLU6 SELU SiLU Sigmoid Softmax Softmax2d Softmin Softplus Softshrink Softsign Tanh Tanhshrink
    Threshold Dropout Dropout# AlphaDropout FeatureAlphaDropout CosineSimilarity
    CircularPad# ConstantPad# ReflectionPad# ReplicationPad# ZeroPad#
    AdaptiveAvgPool# AdaptiveMaxPool# FractionalMaxPool# LPPool# CrossMapLRN2d LocalResponseNorm RMSNorm
    Upsample UpsamplingBilinear2d UpsamplingNearest2d RNNCell LSTMCell GRUCell
    """)
)
reads([parametrizations._WeightNorm])
reads([nn.PairwiseDistance], p=at("norm"))
reads([nn.Hardtanh], min_value=None, max_value=None)
reads(_nn("Embedding EmbeddingBag"), _weight=None, _freeze=None)
reads([*_nn("Linear LazyLinear Bilinear"), linear.NonDynamicallyQuantizableLinear], bias=_bias)
reads(
    _nn("Conv# ConvTranspose# LazyConv# LazyConvTranspose#"),
    bias=_bias,
    stride=_per_axis("stride", 1),
    padding=_per_axis("padding", 0),
    output_padding=_per_axis("output_padding", 0),
    dilation=_per_axis("dilation", 1),
)
reads(
    _nn("AvgPool# MaxPool# MaxUnpool#"),
    stride=_unless_equal("stride", "kernel_size"),
    padding=_per_axis("padding", 0),
)
reads(
    _nn("BatchNorm# InstanceNorm# LazyBatchNorm# LazyInstanceNorm# SyncBatchNorm GroupNorm"),
    bias=lambda norm: _bias(norm) or not norm.affine,
)
reads([nn.LayerNorm], bias=lambda norm: _bias(norm) or not norm.elementwise_affine)

# Losses.
reads(
    _nn("""
    BCELoss BCEWithLogitsLoss CTCLoss CosineEmbeddingLoss CrossEntropyLoss GaussianNLLLoss HingeEmbeddingLoss
    HuberLoss KLDivLoss L1Loss MSELoss MarginRankingLoss MultiLabelMarginLoss MultiLabelSoftMarginLoss
    MultiMarginLoss NLLLoss PoissonNLLLoss SmoothL1Loss SoftMarginLoss TripletMarginLoss
    TripletMarginWithDistanceLoss
    """),
    size_average=None,
    reduce=None,
)
reads(_nn("LinearCrossEntropyLoss"), in_features=at("linear.in_features"), bias=of("linear", _bias))
reads([nn.AdaptiveLogSoftmaxWithLoss], cutoffs=lambda loss: loss.cutoffs[:-1])


# Recurrent layers.
def _dropout_between_layers(rnn: nn.RNNBase) -> Any:
    # With one layer it has no effect, but for a warning from the constructor.
    return rnn.dropout if rnn.num_layers > 1 else DEFAULT


reads([nn.LSTM, nn.GRU], passes_on=(nn.RNNBase,), mode=None, dropout=_dropout_between_layers)
reads([nn.RNN], passes_on=(nn.RNNBase, nn.RNNCell), mode=None, dropout=_dropout_between_layers)

# Attention.
reads(
    [nn.MultiheadAttention],
    bias=has("in_proj_bias"),
    add_bias_kv=has("bias_k"),
    kdim=_unless_equal("kdim", "embed_dim"),
    vdim=_unless_equal("vdim", "embed_dim"),
)
reads(
    [nn.TransformerEncoderLayer, nn.TransformerDecoderLayer],
    d_model=at("self_attn.embed_dim"),
    nhead=at("self_attn.num_heads"),
    batch_first=at("self_attn.batch_first"),
    dim_feedforward=at("linear1.out_features"),
    bias=of("linear1", _bias),
    dropout=at("dropout.p"),
    layer_norm_eps=at("norm1.eps"),
)
reads(
    [nn.TransformerEncoder, nn.TransformerDecoder],
    encoder_layer=at("layers.0"),
    decoder_layer=at("layers.0"),
    num_layers=of("layers", len),
    enable_nested_tensor=at("use_nested_tensor"),  # to ask for it where it cannot be used only warns
)
reads(
    [nn.Transformer],
    custom_encoder=at("encoder"),
    custom_decoder=at("decoder"),
    **dict.fromkeys(  # type: ignore[arg-type]
        ["num_encoder_layers", "num_decoder_layers", "dim_feedforward", "dropout", "activation"]
        + ["layer_norm_eps", "norm_first", "bias"]
    ),
)


# Containers.
def _numbered(container: nn.Module) -> bool:
    return list(container._modules) == list(map(str, range(len(container._modules))))


@infers(nn.Sequential, container=True)
def _sequential(layers: nn.Sequential) -> Call | None:
    if _numbered(layers):
        return Call(tuple(layers._modules.values()), {})
    if any(hasattr(nn.Sequential, name) for name in layers._modules):
        return None  # assignment allows a child called `type` or `float`; the constructor does not
    return Call((OrderedDict(layers._modules),), {})


@infers(nn.ModuleList, container=True)
def _module_list(modules: nn.ModuleList) -> Call | None:
    return Call((list(modules._modules.values()),), {}) if _numbered(modules) else None


@infers(nn.ModuleDict, container=True)
def _module_dict(modules: nn.ModuleDict) -> Call:
    return Call((dict(modules._modules),), {})


@infers(nn.ParameterList)
def _parameter_list(values: nn.ParameterList) -> Call:
    return Call(([held(values, str(index)) for index in range(len(values))],), {})


@infers(nn.ParameterDict)
def _parameter_dict(values: nn.ParameterDict) -> Call:
    # The constructor sorts the keys of a plain dict.
    return Call((OrderedDict((key, held(values, key)) for key in values),), {})
