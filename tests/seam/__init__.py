"""The only place where tests name a private attribute of the product, or patch it.

Each helper does what no input can. Before adding one, look for an argument, a file or a peer that has the same effect.

There is a module for each area, and this one imports none of them, so a worker process loads only those that it uses.
A helper that takes no `monkeypatch` and changes something does so for good, and is for a process of its own.
"""
