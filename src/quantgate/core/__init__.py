"""What every kind of check shares: the result types, the one rule, and its statistics."""
