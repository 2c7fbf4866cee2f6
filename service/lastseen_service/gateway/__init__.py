"""The gateway: it validates requests and appends them to the store, and keeps no state of its own."""
