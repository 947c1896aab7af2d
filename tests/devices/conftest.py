from transports import gpu, gpu_transport, nixl, transport  # noqa: F401
