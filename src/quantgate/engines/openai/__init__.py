"""The `openai` engine."""
