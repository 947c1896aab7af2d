"""What a pool learns of the machine's free memory."""

from kvferry.engine.layout import sizing


def report_free_bytes(monkeypatch, size_bytes):
    """On every device."""
    monkeypatch.setattr(sizing, "free_bytes", lambda device: size_bytes)


def read_limits_from(monkeypatch, proc, cgroups):
    """These folders stand for /proc and /sys/fs/cgroup."""
    monkeypatch.setattr(sizing, "_PROC", proc)
    monkeypatch.setattr(sizing, "_CGROUPS", cgroups)
