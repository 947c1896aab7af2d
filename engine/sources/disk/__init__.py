"""KV on disk. Everything here blocks; the runtime calls it from threads of its own."""
