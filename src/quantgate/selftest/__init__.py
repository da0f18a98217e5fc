"""Planting harmless changes and faults, to see what the gates make of them."""
