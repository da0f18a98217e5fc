"""Finding, identifying and building the weights that a variant loads."""
