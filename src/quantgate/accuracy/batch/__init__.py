"""Batch inference to files, and grading and comparison of those files."""
