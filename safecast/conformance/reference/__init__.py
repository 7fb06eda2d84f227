"""What each op must give, computed without any compiler and without ml_dtypes' rounding.

The StableHLO specification decides, and for floats IEEE 754. What they leave open is no fault:

- Any value stands for a float that does not fit its integer, an integer division by zero or of the
  lowest number by -1, and a result that the format lacks. Any NaN stands for any other.
- A tie in float8_e8m0fnu, which has no even side, may go either way.
- A subnormal float32, float64 or bfloat16 allows any result; a narrower one may be flushed.
- Sums and `isclose` are judged only where neither order nor excess precision matters. A zero from a
  sum, a dot, a chain or an op over rows may have either sign.

Where they are silent, NumPy's answer is asked for: integers wrap, an inexact cast to a float rounds
once to the nearest even, and a shift by an amount out of range shifts every bit out.
"""
