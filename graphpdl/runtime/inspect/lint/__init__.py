"""Looks for PDL races in compiled kernels, with no GPU and no source."""
