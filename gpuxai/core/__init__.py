"""The interfaces between maskers, methods, models and the engine, and the result types."""
