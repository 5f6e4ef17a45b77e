"""Maskers turn masks into model inputs."""
