"""Follows each thread of a CTA through a kernel, in a world where the wait never ends."""
