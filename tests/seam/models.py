"""The transformers host, which is slow to import."""

from kvferry.engine.hosts.transformers import PagedModel


def before_forward(monkeypatch, hook):
    """Each step of a `PagedModel` first calls `hook(model)`, which may block."""
    forward = PagedModel.forward

    def hooked(paged, *arguments):
        hook(paged)
        return forward(paged, *arguments)

    monkeypatch.setattr(PagedModel, "forward", hooked)
