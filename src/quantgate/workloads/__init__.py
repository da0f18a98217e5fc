"""What to ask: prompts, their files, and their token ids."""
