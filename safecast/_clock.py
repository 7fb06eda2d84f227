"""The real clocks, whatever a program's tests put in their place.

A frozen clock would lift each deadline, and a scripted one would run out. freezegun also replaces
the functions wherever a module holds them, but does not look inside a `partial`.
"""

import time
from functools import partial

now = partial(time.monotonic)
date = partial(time.time)
sleep = partial(time.sleep)
