"""Track when embedding ids were last seen, and learn which to evict."""
