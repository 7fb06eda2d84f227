"""PyTorch on CPU: pads the convolutions that reach oneDNN, from inside the dispatcher."""

from safecast.frameworks import Framework
from safecast.table import OpSpec, RemedySpec, Vocabulary
from safecast.table.vocabulary import NUMBERS

_OPS = frozenset({"convolution", "transposed_convolution_backward"})

FRAMEWORK = Framework(
    name="torch",
    distribution="torch",
    version_module="torch.version",
    vocabulary=Vocabulary(
        ops=dict.fromkeys(_OPS, OpSpec()),
        attrs=dict.fromkeys(("dilation", "kernel", "stride"), NUMBERS),
        pattern_keys=("op", "dtype", "rank", "attrs"),
        features=("bf16_fast_math",),
        remedies={"pad-channels": RemedySpec("pad_channels", "copies of both operands")},
        probe_required={"op": _OPS, "input": list[int], "weight": list[int]},
        probe_optional={"stride": int, "padding": int, "dilation": int},
    ),
)
