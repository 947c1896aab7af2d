"""The digest in plain Python, from its definition. It shares no code with the product."""

MASK = 2**64 - 1
G = 0x9E3779B97F4A7C15


def mix(z):
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 & MASK
    z = (z ^ z >> 27) * 0x94D049BB133111EB & MASK
    return z ^ z >> 31


def row_digest(data, buffer, head, token):
    total = 0
    for j, at in enumerate(range(0, len(data), 8)):
        x = int.from_bytes(data[at : at + 8], "little") ^ mix((j + 1) * G & MASK)
        total += (x & 0xFFFFFFFF) * (x >> 32) + x
    return mix(total + (buffer << 48 | head << 32 | token) * G & MASK)
