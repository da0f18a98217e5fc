"""Estimates the KL that quantizing each weight matrix adds, for `explain` and `tune`."""
