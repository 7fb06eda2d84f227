"""`verify` and `diagnose` for PyTorch. Importing this does not import torch."""

from safecast.frameworks.torch.diagnose.backend import TorchBackend

BACKEND = TorchBackend
