"""What to run: the matrix file, options, variants and quantizations."""
