"""Speaking HTTP to an inference server: shared by `llamacpp` and `openai`."""
