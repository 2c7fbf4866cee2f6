"""Interaction logs: reading them, and working out from one which TTL to use."""
