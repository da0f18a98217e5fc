"""Reads prompts, data sets and stored files, and tokenizes prompts."""
