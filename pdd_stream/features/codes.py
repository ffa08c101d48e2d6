"""Categories and groups as numbers."""

from hashlib import blake2b

import numpy as np


def rows_by_number(numbers: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """Each number that occurs, with the ascending rows that have it."""
    order = np.argsort(numbers, kind="stable")
    distinct, starts = np.unique(numbers[order], return_index=True)
    return list(zip(distinct.tolist(), np.split(order, starts[1:]), strict=False))


def codes_of(texts: list[str]) -> np.ndarray:
    """A float64 for each text. Being a hash, it needs no vocabulary to be shared or stored."""
    digests = b"".join(
        blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest() for text in texts
    )
    return (np.frombuffer(digests, "<u8") >> np.uint64(11)).astype(np.float64)


def places_in(known: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Each code's place among the ascending `known`, or -1."""
    if not len(known):
        return np.full(len(codes), -1)
    places = np.minimum(np.searchsorted(known, codes), len(known) - 1)
    return np.where(known[places] == codes, places, -1)
