"""What to run: variants, quantizations and the matrix file."""
