"""What each op must give, computed without any compiler and without ml_dtypes' rounding."""
