"""Control channels, framing, data planes and fault injection. Bytes, with no notion of KV."""
