"""The shell around the protocol: it owns the sockets, threads, timers and devices."""
