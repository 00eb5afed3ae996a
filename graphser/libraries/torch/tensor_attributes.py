"""The attributes of a tensor that a stored computation may read without any trust."""

TENSOR_ATTRIBUTES = frozenset(
    {"shape", "ndim", "dtype", "device", "is_cuda", "requires_grad", "data", "real", "imag", "T", "mT", "mH"}
)
