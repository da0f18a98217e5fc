"""Wiring that only this checkout needs. The fixtures come from the installed plugin."""

pytest_plugins = ["pytester"]
