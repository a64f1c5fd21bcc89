"""One random stream for each purpose, so that changing one part of a workload leaves the rest as it was."""

from dataclasses import dataclass
from hashlib import blake2b

import numpy as np


@dataclass(frozen=True)
class Seed:
    path: tuple[object, ...]

    def __truediv__(self, purpose: object) -> "Seed":
        return Seed((*self.path, purpose))

    def generator(self) -> np.random.Generator:
        """Its first draws do not depend on how many are asked for."""
        return np.random.default_rng(int.from_bytes(blake2b(repr(self.path).encode(), digest_size=16).digest()))

    def draw(self, number: int) -> int:
        """64 random bits for one request or session, in any process and in any order."""
        return int.from_bytes(blake2b(repr((self, number)).encode(), digest_size=8).digest())
