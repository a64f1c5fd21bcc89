"""How a fleet spreads a model over GPUs."""

from dataclasses import dataclass, fields
from typing import Self

from cbench.engine.core.config import EngineOptions


@dataclass(frozen=True)
class Layout:
    """Each field is the engine option of the same name. Whatever counts GPUs asks here."""

    tp: int = 1
    replicas: int = 1
    dp: int = 1
    ep: int = 1

    @classmethod
    def of(cls, options: EngineOptions) -> Self:
        return cls(**{field.name: getattr(options, field.name) for field in fields(cls)})

    @property
    def replica_gpus(self) -> int:
        """The GPUs that hold one copy of the model."""
        return self.tp * self.dp

    @property
    def expert_tp(self) -> int:
        """The GPUs over which one routed expert is split."""
        return max(self.replica_gpus // self.ep, 1)

    def nodes(self, gpus_per_node: int) -> int:
        """Those that one replica spans."""
        return -(-self.replica_gpus // gpus_per_node)

    def __str__(self) -> str:
        """Such as DP 8, EP 8."""
        sizes = {"TP": self.tp, "DP": self.dp, "EP": self.ep}
        return ", ".join(f"{name} {size}" for name, size in sizes.items() if size > 1)

    @property
    def gpus(self) -> int:
        """The GPUs of all the replicas. A prefill pool has a layout of its own."""
        return self.replicas * self.replica_gpus
