"""Reading images, tables and datasets, and saving results."""
