"""The engine protocol, the process boundary and the adapters."""
