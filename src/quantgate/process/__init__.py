"""Child processes that cannot outlive quantgate, and what their logs say."""
