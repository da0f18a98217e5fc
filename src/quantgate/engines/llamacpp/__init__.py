"""The `llamacpp` engine."""
