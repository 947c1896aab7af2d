import asyncio
import tempfile
from pathlib import Path

import pytest
import seam.copies

pytest.register_assert_rewrite("party")

from party import Party  # noqa: E402
from remote import Remote  # noqa: E402

from kvferry.engine import RankGroup, Shard  # noqa: E402


class Cast:
    """Makes parties, and sees them off at the end of a test."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.locals, self.remotes = [], []

    def process(self, kind, *arguments):
        self.remotes.append(Remote(kind, *arguments))
        return self.remotes[-1]

    async def here(self, **options):
        party = Party()
        party.address = await party.open(**options)
        self.locals.append(party)
        return party

    async def apart(self, kind=Party, **options):
        """In a process of its own."""
        party = self.process(kind)
        await party.keep_files_in(self.folder)
        party.address = await party.open(**options)
        return party

    async def group(self, *makers, **options):
        """A rank from each maker: `here` or `apart`."""
        leader, size = f"ipc://{self.folder}/leader-{len(self.locals + self.remotes)}", len(makers)
        return [
            await make(pool={"shard": Shard(rank, size)}, group=RankGroup(rank, size, leader), **options)
            for rank, make in enumerate(makers)
        ]


@pytest.fixture
def small_staging(monkeypatch):
    """Staging of a few chunks, however small they are."""
    seam.copies.shrink_staging(monkeypatch)


@pytest.fixture
async def cast():
    with tempfile.TemporaryDirectory() as folder:  # short enough for a socket's path
        cast = Cast(folder)
        try:
            yield cast
        finally:
            for remote in cast.remotes:
                remote.kill()
            await asyncio.gather(*(party.close() for party in cast.locals))
