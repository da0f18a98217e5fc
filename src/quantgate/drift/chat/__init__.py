"""The drift check of a chat server: whether it runs the model that it claims to."""
