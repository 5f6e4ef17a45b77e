"""Hiding the regions of an image or volume."""
