"""Runs under pytest-xdist: devices, scheduling, and what passes between the processes."""
