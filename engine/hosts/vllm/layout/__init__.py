"""vLLM's cache groups and tensors as a spec and a pool. Whatever is not known to be right is refused."""
