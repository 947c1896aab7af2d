"""What the adapters for inference servers share."""
