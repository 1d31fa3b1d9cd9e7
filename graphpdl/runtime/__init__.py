"""Device facts, the PDL flag, weights, compiling and launching."""
