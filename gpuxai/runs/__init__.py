"""Explaining a whole folder: resumable, on many processes, with a report."""
