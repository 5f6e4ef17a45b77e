"""What users call: each explainer joins a masker, the engine and a method."""
