from soak import soak


async def test_a_short_soak():
    counts = await soak(6)
    assert counts["SIGKILL"]
    assert counts["SIGSTOP"]
    assert counts["verdict verified"]
    assert any(name.startswith("fault") for name in counts)
