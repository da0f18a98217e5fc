"""The self-test: plants faults and harmless changes, and reports what the gates make of them."""
