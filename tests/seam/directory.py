"""The directory's client, which an engine keeps to itself."""

from kvferry.engine.sources.directory import DirectoryClient


def open_client(directory, address=""):
    """What an engine at this address would use. It is an async context manager."""
    return DirectoryClient(directory, address)
