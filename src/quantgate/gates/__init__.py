"""Pure functions from measurements to verdicts."""
