"""Every process that a fleet takes: each replica on its nodes, and the router in front of them."""

import json
import shlex
from dataclasses import dataclass
from typing import NamedTuple

from cbench.engine.core.config import CACHE_ROUTERS
from cbench.engine.sim.fleet.routers import LOAD_SLACK, LONG_PREFIX_SLACK, LONG_PREFIX_TOKENS
from cbench.engine.sim.machine import Machine
from cbench.harness.options.serve_command import PORT, Settings, serve_command

_NODE_GPUS = 8  # assumed for a cost profile
_FIRST_PORT, _PORTS_APART = 8100, 20  # a server also takes the ports that follow its own
_NIXL_PORT, _BOOTSTRAP_PORT, _INIT_PORT = 5600, 8998, 20_000
# By --router. Both routers' cache-aware policy picks the least loaded replica once the loads differ by its thresholds.
_POLICIES = {
    "round-robin": "--policy round_robin",
    "least-loaded": "--policy cache_aware --balance-abs-threshold 0 --balance-rel-threshold 1",
    "prefix": "--policy cache_aware --balance-abs-threshold {} --balance-rel-threshold 1.25 --cache-threshold 0.25",
    "session": "--policy sticky_least_loaded",
}
_SGLANG_POLICIES = _POLICIES | {"session": "--policy manual --assignment-mode min_group"}
_TRTLLM_ROUTERS = {"round-robin": "round_robin", "least-loaded": "load_balancing"}
_TRTLLM_ROUTERS |= dict.fromkeys(CACHE_ROUTERS, "kv_cache_aware")


class Process(NamedTuple):
    role: str  # prefill, decode, replica or router
    host: str
    command: str


class FleetCommands(NamedTuple):
    processes: list[Process]  # the router comes last, and listens where a single replica would
    of_one_replica: str
    notes: list[str]  # on what the commands cannot say
    naming: str | None = None  # how they call the nodes, if there are several


@dataclass(frozen=True)
class _Place:
    """Where one replica runs."""

    machine: Machine
    hosts: list[str]
    first_gpu: int
    shares_node: bool  # it leaves some of its node's GPUs to others

    @property
    def port(self) -> int:
        return _FIRST_PORT + _PORTS_APART * self.first_gpu

    @property
    def address(self) -> str:
        return f"{self.hosts[0]}:{self.port}"


def fleet_commands(server: str, machine: Machine, prefix_tokens: float = 0) -> FleetCommands:
    """`prefix_tokens` is the mean length of the prefixes that only one replica has."""
    naming = None
    notes = list(dict.fromkeys(note for pool in machine.pools for note in serve_command(server, pool)[1]))
    places = _places(machine)
    hosts = list(dict.fromkeys(host for place in places for host in place.hosts))
    if len(hosts) > 1:
        naming = f"The commands call the nodes {hosts[0]} to {hosts[-1]}; put in your own names or addresses."
    has_router = len(places) > 1 or _routes_to_ranks(machine)
    processes = [process for place in places for process in _replica(server, place, is_alone=not has_router)]
    if has_router and machine.options.router == "session":
        header = "X-SMG-Routing-Key" if server == "sglang" else "X-Session-ID"
        notes.append(f"The router keeps a session together by the header {header}, which your clients must send.")
    if server == "trtllm" and _routes_to_ranks(machine):
        notes.append("The simulation kept a prefix on one rank, and no router is known to choose TensorRT-LLM's ranks.")
    if has_router:
        processes.append(Process("router", hosts[0], _router(server, machine, places, prefix_tokens)))
    if machine.prefill or len(places[0].hosts) > 1:  # it cannot serve without the other processes
        return FleetCommands(processes, next(p.command for p in processes if p.role != "prefill"), notes, naming)
    return FleetCommands(processes, serve_command(server, machine)[0], notes, naming)


def _routes_to_ranks(machine: Machine) -> bool:
    """Each data-parallel rank has a cache of its own."""
    return machine.options.router in CACHE_ROUTERS and machine.pools[0].layout.dp > 1


def _places(machine: Machine) -> list[_Place]:
    """Replicas fill one node after another, the widest first. Two kinds of GPU share none."""
    spots: list[tuple[Machine, range, int]] = []
    nodes, free, hardware = 0, 0, machine.profile.source.hardware
    for pool in sorted(machine.pools, key=lambda pool: -pool.layout.replica_gpus):
        size, gpus, source = _node_gpus(pool), pool.layout.replica_gpus, pool.profile.source
        for _ in range(pool.layout.replicas):
            spanned = pool.layout.nodes(size)
            if gpus > free or source.hardware != hardware:
                nodes, free, hardware = nodes + spanned, size, source.hardware
            spots.append((pool, range(nodes - spanned, nodes), size - free))
            free = max(free - gpus, 0)
    places = [
        _Place(
            pool,
            [f"node-{node}" if nodes > 1 else "localhost" for node in spanned],
            first_gpu,
            pool.layout.replica_gpus < _node_gpus(pool),
        )
        for pool, spanned, first_gpu in spots
    ]
    return sorted(places, key=lambda place: place.machine.pool != "prefill")


def _node_gpus(pool: Machine) -> int:
    if pool.server:
        return pool.server.deployment.gpu.gpus_per_node
    return _NODE_GPUS if pool.profile.source.gpu else pool.layout.replica_gpus


def _replica(server: str, place: _Place, *, is_alone: bool) -> list[Process]:
    machine, hosts, role = place.machine, place.hosts, place.machine.pool or "replica"
    gpus, own = machine.layout.replica_gpus, Settings()
    if not is_alone:
        own |= {"host": hosts[0], "port": place.port}
        if place.shares_node:
            is_amd = machine.server and machine.server.deployment.gpu.vendor == "amd"
            own["amd_gpus" if is_amd else "gpus"] = ",".join(map(str, range(place.first_gpu, place.first_gpu + gpus)))
    if server == "trtllm" and len(hosts) > 1:  # MPI starts the other nodes' processes
        slots = ",".join(f"{host}:{gpus // len(hosts)}" for host in hosts)
        launcher = f"mpirun -n {gpus} --host {slots} trtllm-llmapi-launch"
        return [Process(role, hosts[0], serve_command(server, machine, own, launcher)[0])]
    return [
        Process(role, host, serve_command(server, machine, own | _on_node(server, place, node))[0])
        for node, host in enumerate(hosts)
    ]


def _on_node(server: str, place: _Place, node: int) -> Settings:
    """How a replica's processes find each other, and the other pool finds them."""
    layout, pool, (head, *others), settings = place.machine.layout, place.machine.pool, place.hosts, Settings()
    spans: Settings = {"nodes": len(place.hosts), "node": node, "head": head}
    spans = spans if others else {}
    if server == "vllm":
        ranks, left_over = divmod(layout.dp, len(place.hosts))
        if others and not left_over:
            spans = {"local_ranks": ranks, "head_of_ranks": head, "first_rank": node * ranks or None}
        if pool:
            settings = {"transfer_host": place.hosts[node], "transfer_port": _NIXL_PORT + place.first_gpu}
        serves_no_requests: Settings = {"headless": True, "host": None, "port": None}
        return settings | spans | (serves_no_requests if node else {})
    if server == "sglang":
        settings = {"transfer_port": _BOOTSTRAP_PORT + place.first_gpu} if pool == "prefill" else {}
        return settings | spans | ({"head": f"{head}:{_INIT_PORT}", "host": place.hosts[node]} if others else {})
    return {}


def _router(server: str, machine: Machine, places: list[_Place], prefix_tokens: float) -> str:
    router, host = machine.options.router, min(place.hosts[0] for place in places)
    prefill, decode = ([place for place in places if (place.machine.pool == "prefill") is it] for it in (True, False))
    if server == "trtllm" and prefill:
        decode_router = "least-loaded" if router in CACHE_ROUTERS else router
        pools = {"context_servers": (prefill, router), "generation_servers": (decode, decode_router)}
        config: dict[str, object] = {"hostname": host, "port": PORT, "backend": "pytorch"}
        for key, (members, name) in pools.items():
            urls = [place.address for place in members]
            config[key] = {"num_instances": len(urls), "urls": urls, "router": {"type": _TRTLLM_ROUTERS[name]}}
        return f"echo {shlex.quote(json.dumps(config))} > router.yaml && trtllm-serve disaggregated -c router.yaml"
    is_sglang = server == "sglang"
    slack = LONG_PREFIX_SLACK if prefix_tokens >= LONG_PREFIX_TOKENS else LOAD_SLACK
    words = [
        "python -m sglang_router.launch_router" if is_sglang else "vllm-router",
        f"--port {PORT}",
        (_SGLANG_POLICIES if is_sglang else _POLICIES)[router].format(slack),
    ]
    if _routes_to_ranks(machine) and server != "trtllm":
        words.append("--dp-aware" if is_sglang else f"--intra-node-data-parallel-size {machine.pools[0].layout.dp}")
    if not prefill:
        return " ".join([*words, "--worker-urls", *(f"http://{place.address}" for place in decode)])
    words.append("--pd-disaggregation" if is_sglang else "--vllm-pd-disaggregation")
    words += ["--decode-policy power_of_two"] * (router in CACHE_ROUTERS)
    for place in prefill:
        words += ["--prefill", f"http://{place.address}", *[str(_BOOTSTRAP_PORT + place.first_gpu)] * is_sglang]
    return " ".join([*words, *(f"--decode http://{place.address}" for place in decode)])
