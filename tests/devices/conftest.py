from transports import nixl, transport  # noqa: F401
