"""Aborts on an Arm CPU with SVE under jaxlib before 0.6.0, unless it is guarded.

python tools/lab.py neoverse-n2 jax==0.5.0 -- examples/jax_bfloat16_on_arm.py
"""

import jax
import jax.numpy as jnp
import numpy as np

import safecast

safecast.install()

labels = np.array([2, 0, 5, 1, 1, 3])
print(np.asarray(jax.nn.one_hot(labels, 6, dtype=jnp.bfloat16)).argmax(1))
