"""The engine protocol, the `Engine` that runs an adapter, and one folder for each adapter."""
