"""`quantgate tune`: the checkpoint with the least drift within a budget."""
