"""Capture, edges, buckets and `wrap`."""
