"""Whatever holds KV by content, and the one server in front of it."""
