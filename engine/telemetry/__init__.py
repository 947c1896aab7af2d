"""What an engine tells of its transfers."""
