"""Drives an engine through a workload and returns plain measurements."""
