"""The `production` preset: what a build writes under load, against what it computes alone."""
