"""What every store shares: how a prompt is cut into entries, where it can resume, and who reads and writes what."""
