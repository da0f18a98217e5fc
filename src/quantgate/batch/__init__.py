"""Batch inference to files, and grading and comparing such files."""
