"""Child processes that cannot outlive quantgate, and the errors read from their logs."""
