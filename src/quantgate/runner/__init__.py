"""Runs the checks of a matrix. pytest, the commands and `quantgate.run` all call `Runner`."""
