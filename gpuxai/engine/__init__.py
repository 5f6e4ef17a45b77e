"""The only code that calls the model. Start reading at `Engine.open`, in engine.py."""
