"""The gateway, the worker, their stores and the command line."""
