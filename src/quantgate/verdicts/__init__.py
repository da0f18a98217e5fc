"""What every kind of check shares: gate results, checks, thresholds and statistics."""
