from transports import gpu, nixl, transport  # noqa: F401
