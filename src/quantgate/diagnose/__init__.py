"""The self-test, which plants faults for the gates, and `explain`, which finds their causes."""
