"""The only code that calls the model."""
