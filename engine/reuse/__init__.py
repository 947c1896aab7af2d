"""Block allocation, the prefix cache and its commit gate."""
