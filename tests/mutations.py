"""Damages a file's bytes at random, for the fuzzers."""


def damaged(data, rng, splices=()):
    """Return the bytes with a few places replaced: by noise, by other parts of them, or by one of the splices."""
    data = bytearray(data)
    for _ in range(rng.choice((1, 2, 8))):
        at = rng.randrange(len(data) or 1)
        other = rng.randrange(len(data) or 1)
        usual = [rng.randbytes(1), b"9" * 25, b"-", data[other:][:9]]
        data[at : at + rng.choice((0, 1, 1, 9))] = rng.choice([*usual, *splices])
    return bytes(data)
