"""Mask sampling, least squares and standard errors."""
