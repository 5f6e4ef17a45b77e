"""Views of results. Nothing here needs a model."""
