"""Symmetric matrices, one file for each kind. Nothing here knows about probability."""
