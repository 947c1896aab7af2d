"""The store in this process's host memory."""
