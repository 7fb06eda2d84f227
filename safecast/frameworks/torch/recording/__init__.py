"""For `safecast record` and `compare`: programs as data, their calls, and a reference for them."""
