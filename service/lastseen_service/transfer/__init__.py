"""Copies of a model: to and from Parquet, from RecSDK's saves, and into a service."""
