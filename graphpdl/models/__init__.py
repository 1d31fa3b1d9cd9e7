"""Whole models: swapping the layers of a torch model for ours."""
