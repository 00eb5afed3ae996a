"""A case for every module class of torch.nn, or the reason why there is none."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from catalogue import Case, data
from torch import nn

CLASSES = {c for c in vars(nn).values() if isinstance(c, type) and issubclass(c, nn.Module)}
CASES = []
NO_CASE = {"RNNBase": "a base class", "RNNCellBase": "a base class"}
ASSEMBLED = {
    "Container": "its constructor warns that it is deprecated",
    "NLLLoss2d": "its constructor warns that it is deprecated",
    "DataParallel": "its constructor moves the module to a GPU",
}
NOT_VARIED = {
    *("device", "dtype", "device_ids", "output_device", "process_group"),  # a matter of the machine
    *("size_average", "reduce", "min_value", "max_value"),  # deprecated spellings
    *("_weight", "_freeze"),  # the state of a parameter
}


def case(names, make, *inputs):
    for name in names.split():
        if hasattr(nn, name):
            CASES.append(Case(getattr(nn, name), make, (lambda m: m(*inputs)) if inputs else None))


def ranked(names, make, inputs=lambda rank: [data(2, 4, *[6] * rank)]):
    """A case for each of the 1d, 2d and 3d classes; `make` takes the rank too."""
    for rank in (1, 2, 3):
        each = " ".join(f"{name}{rank}d" for name in names.split())
        case(each, lambda new, rank=rank: make(new, rank), *inputs(rank))


X, Y, IMAGE, SEQUENCE = data(3, 4) - 0.5, data(3, 4, seed=2), data(2, 4, 6, 6), data(2, 3, 4)
LABELS, SIGNS, WEIGHT = torch.tensor([0, 3, 2]), torch.tensor([1.0, -1.0, 1.0]), data(4)


def in_place(names, **arguments):
    for name in names.split():
        CASES.append(Case(getattr(nn, name), lambda c: c(inplace=True, **arguments), lambda m: m(X.clone())))


case("Module", lambda c: c())
case("Identity LogSigmoid Sigmoid Softsign Tanh Tanhshrink Softmax2d", lambda c: c(), IMAGE)
in_place("Hardsigmoid Hardswish Mish ReLU ReLU6 SELU SiLU")
in_place("CELU ELU", alpha=0.5)
in_place("Hardtanh", min_val=-0.2, max_val=0.3)
in_place("LeakyReLU", negative_slope=0.3)
in_place("RReLU", lower=0.2, upper=0.6)
in_place("Threshold", threshold=0.1, value=2)
in_place("Dropout Dropout1d AlphaDropout FeatureAlphaDropout", p=0.3)
case("Dropout2d Dropout3d", lambda c: c(0.3, inplace=True))
case("GELU", lambda c: c("tanh"), X)
case("GLU LogSoftmax Softmax Softmin", lambda c: c(dim=0), IMAGE)
case("Hardshrink Softshrink", lambda c: c(0.2), X)
case("PReLU", lambda c: c(4, init=0.1), X)
case("Softplus", lambda c: c(2, threshold=0.5), X)

case("Linear", lambda c: c(4, 2, bias=False), X)
case("LazyLinear", lambda c: c(2, bias=False), X)
case("Bilinear", lambda c: c(4, 4, 2, bias=False), X, Y)
TABLE = {"padding_idx": -1, "max_norm": 9.0, "norm_type": 1.0, "scale_grad_by_freq": True, "sparse": True}
case("Embedding", lambda c: c(5, 3, **TABLE), LABELS)
BAG = torch.tensor([0, len(LABELS)])
case("EmbeddingBag", lambda c: c(5, 3, mode="sum", include_last_offset=True, **TABLE), LABELS, BAG)

CONV = {"stride": 2, "padding": 1, "dilation": 2, "groups": 2, "bias": False}
ranked("Conv", lambda c, n: c(4, 2, 3, padding_mode="reflect", **CONV))
ranked("Conv", lambda c, n: c(4, 2, (3, 1, 5)[:n], padding="same"))
ranked("LazyConv", lambda c, n: c(2, 3, padding_mode="circular", **CONV))
ranked("ConvTranspose", lambda c, n: c(4, 2, 3, output_padding=1, **CONV))
ranked("LazyConvTranspose", lambda c, n: c(2, 3, output_padding=1, **CONV))

ranked("AvgPool MaxPool", lambda c, n: c(2))
ranked("AvgPool", lambda c, n: c(3, 2, 1, True, False, *[5][: n - 1]))
ranked("MaxPool", lambda c, n: c(3, 2, 1, 2, return_indices=True, ceil_mode=True))
ranked("MaxUnpool", lambda c, n: c(3, 2, 1), lambda n: [data(1, 1, *[2] * n), data(1, 1, *[2] * n).long()])
ranked("LPPool", lambda c, n: c(2, 3, stride=2, ceil_mode=True))
ranked("AdaptiveAvgPool", lambda c, n: c((2, None, 3)[:n]))
ranked("AdaptiveMaxPool", lambda c, n: c(2, return_indices=True))
for rank in (2, 3):
    name, image = f"FractionalMaxPool{rank}d", data(2, 4, *[6] * rank)
    case(name, lambda c: c(2, output_ratio=0.5, return_indices=True), image)
    case(name, lambda c, rank=rank: c(2, output_size=3, _random_samples=data(2, 4, rank)), image)

ranked("CircularPad ReflectionPad ReplicationPad ZeroPad", lambda c, n: c((1, 2) * n))
ranked("ConstantPad", lambda c, n: c(2, 0.5))

ranked("BatchNorm", lambda c, n: c(4, 0.1, None, affine=False, track_running_stats=False))
ranked("LazyBatchNorm LazyInstanceNorm", lambda c, n: c(0.1, 0.3, affine=False, track_running_stats=False))
ranked("BatchNorm InstanceNorm", lambda c, n: c(4, 0.1, 0.3, affine=True, track_running_stats=True))
ranked("LazyBatchNorm LazyInstanceNorm", lambda c, n: c())
case("SyncBatchNorm", lambda c: c(4, 0.1, None, affine=False, track_running_stats=False), X)
case("GroupNorm", lambda c: c(2, 4, 0.1, affine=False), X)
case("LayerNorm RMSNorm", lambda c: c((3, 4), 0.1, elementwise_affine=False), X)
case("LayerNorm", lambda c: c(4, bias=False), X)
if "bias" in nn.GroupNorm.__init__.__code__.co_varnames:
    ranked("BatchNorm InstanceNorm", lambda c, n: c(4, affine=True, bias=False))
    ranked("LazyBatchNorm LazyInstanceNorm", lambda c, n: c(bias=False))
    case("SyncBatchNorm", lambda c: c(4, bias=False), X)
    case("GroupNorm", lambda c: c(2, 4, bias=False), X)
case("CrossMapLRN2d LocalResponseNorm", lambda c: c(3, alpha=0.1, beta=0.5, k=2), IMAGE)

case("Flatten", lambda c: c(0, 1), IMAGE)
case("Unflatten", lambda c: c(1, (2, 2)), X)
case("Unfold", lambda c: c(2, dilation=2, padding=1, stride=2), IMAGE)
case("Fold", lambda c: c((6, 6), 2, dilation=2, padding=1, stride=2), data(2, 4, 9))
case("PixelShuffle PixelUnshuffle ChannelShuffle", lambda c: c(2), IMAGE)
case("Upsample", lambda c: c(None, 1.5, "bilinear", align_corners=False, recompute_scale_factor=True), IMAGE)
case("Upsample UpsamplingBilinear2d UpsamplingNearest2d", lambda c: c(size=(7, 8)), IMAGE)
case("UpsamplingBilinear2d UpsamplingNearest2d", lambda c: c(scale_factor=(2, 3)), IMAGE)
case("CosineSimilarity", lambda c: c(0, eps=0.1), X, Y)
case("PairwiseDistance", lambda c: c(1.0, 0.1, keepdim=True), X, Y)

RNN = {"num_layers": 2, "bias": False, "batch_first": True, "dropout": 0.3, "bidirectional": True}
case("RNN", lambda c: c(4, 3, nonlinearity="relu", **RNN), SEQUENCE)
case("GRU", lambda c: c(4, 3, **RNN), SEQUENCE)
case("LSTM", lambda c: c(4, 3, proj_size=2, **RNN), SEQUENCE)
case("RNNCell", lambda c: c(4, 3, False, "relu"), X)
case("GRUCell LSTMCell", lambda c: c(4, 3, bias=False), X)


def layer(new, activation=F.gelu):
    return new(4, 2, 6, 0.2, activation, 0.1, batch_first=True, norm_first=True, bias=False)


def encoder(new):
    return new(layer(nn.TransformerEncoderLayer), 2, nn.LayerNorm(4), False, mask_check=False)


def decoder(new):
    return new(layer(nn.TransformerDecoderLayer), 2, nn.LayerNorm(4))


KEYS, VALUES = data(2, 3, 5), data(2, 3, 6)
case("MultiheadAttention", lambda c: c(4, 2, 0.2, False, True, True, 5, 6, True), SEQUENCE, KEYS, VALUES)
case("MultiheadAttention", lambda c: c(4, 2), SEQUENCE, SEQUENCE, SEQUENCE)
case("TransformerEncoderLayer", layer, SEQUENCE)
case("TransformerEncoderLayer", lambda c: layer(c, nn.PReLU()), SEQUENCE)
case("TransformerDecoderLayer", lambda c: layer(c, "gelu"), SEQUENCE, SEQUENCE)
case("TransformerEncoder", encoder, SEQUENCE)
case("TransformerEncoder", lambda c: c(nn.TransformerEncoderLayer(4, 2, 6, batch_first=True), 2), SEQUENCE)
case("TransformerDecoder", decoder, SEQUENCE, SEQUENCE)
case("Transformer", lambda c: c(4, 2, 1, 2, 6, 0.2, "gelu", None, None, 0.1, True, True, False), X, X)
case(
    "Transformer",
    lambda c: c(
        4, 2, custom_encoder=encoder(nn.TransformerEncoder), custom_decoder=decoder(nn.TransformerDecoder)
    ),
    X,
    X,
)

SUM = {"reduction": "sum"}
case("L1Loss MSELoss SoftMarginLoss", lambda c: c(**SUM), X, Y)
case("BCELoss MultiLabelSoftMarginLoss", lambda c: c(WEIGHT.clone(), **SUM), Y, Y)
case("BCEWithLogitsLoss", lambda c: c(WEIGHT.clone(), pos_weight=2 * WEIGHT, **SUM), X, Y)
case("CTCLoss", lambda c: c(1, zero_infinity=True, **SUM), X, LABELS[1:], (3,), (2,))
case("CosineEmbeddingLoss", lambda c: c(0.2, **SUM), X, Y, SIGNS)
case("MarginRankingLoss", lambda c: c(0.2, **SUM), X[:, 0], Y[:, 0], SIGNS)
case("HingeEmbeddingLoss", lambda c: c(0.2, **SUM), X[:, 0], SIGNS)
case("CrossEntropyLoss", lambda c: c(WEIGHT.clone(), ignore_index=2, label_smoothing=0.1, **SUM), X, LABELS)
case("NLLLoss NLLLoss2d", lambda c: c(WEIGHT.clone(), ignore_index=2, **SUM), X, LABELS)
case("GaussianNLLLoss", lambda c: c(full=True, eps=0.1, **SUM), X, Y, Y)
case("HuberLoss", lambda c: c(delta=0.2, **SUM), X, Y)
case("SmoothL1Loss", lambda c: c(beta=0.2, **SUM), X, Y)
case("KLDivLoss", lambda c: c(log_target=True, **SUM), X, Y)
case("MultiLabelMarginLoss", lambda c: c(**SUM), X, (3 * Y).long())
case("MultiMarginLoss", lambda c: c(2, 0.5, WEIGHT.clone(), **SUM), X, LABELS)
case("PoissonNLLLoss", lambda c: c(False, True, eps=0.1, **SUM), Y, Y)
case("TripletMarginLoss", lambda c: c(0.5, 1.0, 0.1, True, **SUM), X, Y, -Y)
for distance in (lambda: F.cosine_similarity, nn.CosineSimilarity):
    case(
        "TripletMarginWithDistanceLoss",
        lambda c, distance=distance: c(distance_function=distance(), margin=0.5, swap=True, **SUM),
        *(X, Y, -Y),
    )
case("AdaptiveLogSoftmaxWithLoss", lambda c: c(4, 6, [2, 4], div_value=2.0, head_bias=True), X, LABELS)
case(
    "LinearCrossEntropyLoss",
    lambda c: c(4, 4, bias=True, weight=WEIGHT.clone(), ignore_index=2, label_smoothing=0.1, **SUM),
    *(X, LABELS),
)
case("LinearCrossEntropyLoss", lambda c: c(4, 4, out_features=(2,), options=nn.LinearCrossEntropyOptions()))

case("Sequential", lambda c: c(nn.Linear(4, 2), nn.Tanh()), X)
case("Sequential", lambda c: c(OrderedDict(z=nn.Linear(4, 2), a=nn.Tanh())), X)
case("ModuleList", lambda c: c([nn.Linear(4, 2), None, nn.Tanh()]))
case("ModuleDict", lambda c: c({"z": nn.Linear(4, 2), "a": nn.Tanh()}))
case("ParameterList", lambda c: c([nn.Parameter(data(2)), "text", nn.Parameter(data(3))]))
case("ParameterDict", lambda c: c([("z", nn.Parameter(data(2))), ("a", nn.Parameter(data(3)))]))
case("Container", lambda c: c(fc=nn.Linear(4, 2)))
case("DataParallel", lambda c: nn.Sequential(c(nn.Linear(4, 2), dim=1)), X)
