"""`safecast hunt`, for any framework: draws programs, judges them, and tests the guard on them."""
