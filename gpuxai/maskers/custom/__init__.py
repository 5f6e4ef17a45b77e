"""Maskers that users write, checked and made ready for the engine."""
