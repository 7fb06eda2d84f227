"""PyTorch on CPU: pads the convolutions that reach oneDNN, from inside the dispatcher."""

from safecast.frameworks import Framework
from safecast.table import RemedySpec, Vocabulary

_OPS = frozenset({"convolution", "transposed_convolution_backward"})

FRAMEWORK = Framework(
    name="torch",
    distribution="torch",
    version_module="torch.version",
    vocabulary=Vocabulary(
        ops=_OPS,
        attrs=frozenset({"dilation", "kernel", "stride"}),
        pattern_keys=frozenset({"op", "dtype", "rank", "attrs"}),
        remedies={"pad-channels": RemedySpec()},
        probe_required={"op": _OPS, "input": list[int], "weight": list[int]},
        probe_optional={"stride": int, "padding": int, "dilation": int},
    ),
)
