"""What it costs for GPUs to exchange data: within an NVLink or Infinity Fabric domain, and over the network."""

import math

import numpy as np
from numpy.typing import NDArray

from cbench.engine.sim.cost.constants import KernelCosts, RuntimeCosts
from cbench.engine.sim.model.deployment import Deployment
from cbench.engine.sim.model.runtimes import RUNTIMES

Floats = NDArray[np.float64]

_TRANSFER_SHARE = 0.7  # assumed, of a link's bandwidth, for copying a KV cache block by block


class Links:
    """The times of one collective, on the GPU that finishes last."""

    def __init__(self, deployment: Deployment, kernels: KernelCosts, runtime: RuntimeCosts) -> None:
        self._deployment, self._gpu, self._kernels, self._runtime = deployment, deployment.gpu, kernels, runtime
        self._network_byte_ms = 1e-6 / (self._gpu.network_gb_per_s * kernels.network_share)

    def all_reduce_ms(self, tokens: Floats) -> Floats:
        """A ring moves 2(n-1)/n of the data over a link; small steps send all of it to each peer.

        Beyond a domain, each GPU then reduces its own part of the data with those of the other domains.
        """
        kernels, tp, token_bytes = self._kernels, self._deployment.tp, 2 * self._deployment.model.hidden
        near, domains = self._spread(tp)
        copy_ms = token_bytes * self._byte_ms(near)
        link_share = kernels.nvlink_share if self._gpu.nvlink_gb_per_s else kernels.pcie_share
        ring_ms = tokens * 2 * (near - 1) / near * copy_ms / link_share
        one_shot_tokens = np.minimum(tokens, RUNTIMES[self._deployment.runtime].one_shot_tokens)
        one_shot_ms = one_shot_tokens * (near - 1) * copy_ms / kernels.one_shot_share
        latency_us = self._runtime.all_reduce_us * math.log2(near) + kernels.network_us * math.log2(domains)
        far_ms = tokens * 2 * (domains - 1) / domains * token_bytes / near * self._network_byte_ms
        return 1e-3 * latency_us + np.maximum(ring_ms, one_shot_ms) + far_ms

    def exchange_ms(self, tokens: Floats, token_bytes: float, experts_per_token: int) -> Floats:
        """To send the tokens of all data-parallel ranks to their experts and back, with `token_bytes` both ways.

        A token goes once to each GPU that has a part of one of its experts. With whole experts that is an all-to-all.
        With --ep 1 it goes to every GPU, by an all-gather and a reduce-scatter, and so crosses to each domain once.
        """
        kernels, layout = self._kernels, self._deployment.layout
        gpus, (near, domains) = layout.replica_gpus, self._spread(layout.replica_gpus)
        reached = 1 - (1 - 1 / layout.ep) ** experts_per_token  # the chance that a token goes to a given GPU
        peer_bytes = tokens / gpus * reached * token_bytes
        link_share = kernels.exchange_share if self._gpu.nvlink_gb_per_s else kernels.pcie_share
        near_ms = peer_bytes * (near - 1) * self._byte_ms(near) / link_share
        far_ms = peer_bytes * (gpus - near if layout.ep > 1 else domains - 1) * self._network_byte_ms
        latency_us = self._runtime.exchange_us + kernels.network_exchange_us * (domains > 1)
        return 2e-3 * latency_us + near_ms + far_ms

    def transfer_gb_ms(self) -> float:
        """Each of a rank's GPUs moves its own part of a KV cache. Only a rack's NVLink reaches another pool."""
        gpu = self._gpu
        gb_per_s = (gpu.domain_gpus > gpu.gpus_per_node and gpu.nvlink_gb_per_s) or gpu.network_gb_per_s
        return 1e3 / (self._deployment.tp * gb_per_s * _TRANSFER_SHARE)

    def _spread(self, gpus: int) -> tuple[float, int]:
        """The GPUs in each domain, and the domains."""
        domains = math.ceil(gpus / self._gpu.domain_gpus)
        return gpus / domains, domains

    def _byte_ms(self, gpus: float) -> float:
        """Infinity Fabric has no switch: a GPU has a link to each of the others, and uses only those to its peers."""
        gpu = self._gpu
        if not gpu.nvlink_gb_per_s:
            return 1e-6 / gpu.pcie_gb_per_s
        used = (gpus - 1) / (gpu.domain_gpus - 1) if gpu.vendor == "amd" and gpus > 1 else 1
        return 1e-6 / (gpu.nvlink_gb_per_s * used)
