"""What a model is, what it is given, and what its scores mean."""
