"""Hiding the columns of a row."""
