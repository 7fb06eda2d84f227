"""PyTorch on CPU: guards what torch.compile compiles, and the eager kernels that rules name."""

from safecast.frameworks import Framework
from safecast.frameworks.torch.vocabulary import VOCABULARY

FRAMEWORK = Framework(
    name="torch", distribution="torch", version_module="torch.version", vocabulary=VOCABULARY
)
