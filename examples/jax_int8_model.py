"""An int8-quantised classifier, whose scores are wrong on recent jaxlib unless it is guarded.

python examples/jax_int8_model.py
safecast run examples/jax_int8_model.py
"""

import jax
import numpy as np

generator = np.random.default_rng(0)
images = generator.integers(-8, 8, (256, 64), np.int8)
hidden_weights = generator.integers(-8, 8, (64, 128), np.int8)
output_weights = generator.integers(-8, 8, (64, 10), np.int8)


def classify(images, hidden_weights, output_weights):
    hidden = images.astype(np.int32) @ hidden_weights.astype(np.int32)
    requantised = (hidden.astype(np.float32) / 16).astype(np.int8)  # truncates, in NumPy and XLA
    pooled = requantised.reshape(-1, 64, 2).max(-1)
    return (pooled.astype(np.int32) @ output_weights.astype(np.int32)).argmax(-1)


arguments = images, hidden_weights, output_weights
wrong = np.count_nonzero(jax.jit(classify)(*arguments) != classify(*arguments))
print(f"{wrong} of {len(images)} predictions differ from NumPy's")
