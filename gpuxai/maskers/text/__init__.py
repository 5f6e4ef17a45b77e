"""Hiding the words of a text."""
