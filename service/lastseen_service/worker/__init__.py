"""The worker: it holds the tables in memory, and applies each model's log to them."""
