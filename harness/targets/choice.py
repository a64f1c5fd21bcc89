"""Which target the user chose, as plain data that a study can vary and hand to another process."""

import re
import shlex
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from cbench.engine.core.config import SCALING_OPTIONS, EngineOptions
from cbench.engine.core.errors import EngineError, OptionError
from cbench.harness.client.options import ClientOptions
from cbench.harness.errors import BadInput, CbenchError
from cbench.harness.formatting import flag, option_words
from cbench.harness.results.config import Setting
from cbench.harness.targets.base import Log, Target, TargetWords
from cbench.harness.targets.engine_options import engine_options
from cbench.harness.targets.scaling_options import within_window
from cbench.harness.targets.support import check_bundled, check_simulated, client_for
from cbench.harness.values import as_text
from cbench.harness.workload.spec.workload import Workload

_PLACEHOLDER = re.compile(r"\{([A-Za-z][\w-]*)\}")


@dataclass(frozen=True)
class TargetChoice:
    urls: Sequence[str] = field(default=(), repr=False)
    simulate: str | None = None
    serve_cmd: str | None = field(default=None, repr=False)
    settings: dict[str, Setting] = field(default_factory=dict)  # engine options, or values for serve_cmd
    client: ClientOptions = field(default_factory=ClientOptions)
    defaults: dict[str, Setting] = field(default_factory=dict)  # engine options from which a search may depart
    flags: dict[str, Setting] = field(default_factory=dict)  # the target's other options; None for a secret value
    logged: dict[str, Setting] = field(default_factory=dict)  # those of `settings` that --server-log gives

    @property
    def is_external(self) -> bool:
        return bool(self.urls or self.serve_cmd)

    def with_settings(self, settings: Mapping[str, Setting]) -> "TargetChoice":
        return replace(self, settings={**self.settings, **settings})

    def words(self) -> TargetWords | None:
        """--serve-cmd may hold secrets, and only a sweep takes it."""
        if self.serve_cmd:
            return None
        options = {"simulate": self.simulate} if self.simulate else {"model": self.client.model}
        own = {name: value for name, value in self.settings.items() if self.logged.get(name) != value}
        given = {name: value for name, value in (options | self.flags | own).items() if value is not None}
        return TargetWords(option_words(given), [flag(name) for name, value in self.flags.items() if value is None])

    def check(self, workload: Workload) -> None:
        """Finds what can be found without starting anything."""
        if self.simulate and self.is_external:
            raise BadInput("--simulate and --url or --serve-cmd are different targets; choose one")
        client = self._client(workload)
        if self.serve_cmd:
            self._command()
        elif self.urls and self.settings:
            raise BadInput(
                f"{flag(next(iter(self.settings)))} sets the bundled engine, and a server at --url has its own "
                "settings; leave it out, or sweep the server's flags with --serve-cmd"
            )
        elif self.urls:
            client.addresses(self.urls)
        elif self.simulate:
            self.simulator(workload)
        else:
            self.engine(workload)

    def engine(self, workload: Workload) -> EngineOptions:
        options = engine_options(self.defaults | self.settings, workload.engine, f"the workload {workload.title}")
        if not (arrival := workload.curve_arrival):
            return options
        timetables = {name: getattr(options, name) for name in SCALING_OPTIONS if name.endswith("timetable")}
        return options.model_copy(update={name: within_window(own, arrival) for name, own in timetables.items() if own})

    def simulator(self, workload: Workload) -> Target:
        """Unlike a server, it holds nothing that has to be closed."""
        from cbench.engine.sim.machine import find_machine
        from cbench.harness.targets.simulated import Simulated

        assert self.simulate
        check_simulated(workload)
        with engine_errors():
            target = Simulated(find_machine(self.simulate, self.engine(workload)))
        target.words = self.words()
        return target

    @contextmanager
    def open(self, workload: Workload, log: Log) -> Iterator[Target]:
        """Each kind is imported only when it is used, which gets the first request to a URL out sooner."""
        with engine_errors():
            if self.simulate:
                yield self.simulator(workload)
            elif self.urls and not self.serve_cmd:
                from cbench.harness.targets.endpoint import Endpoint

                if workload.engine:
                    log("The workload's engine settings do not apply to a server at --url.")
                endpoint = Endpoint(self.urls, self._client(workload), log)
                endpoint.words = self.words()
                yield endpoint
            else:
                from cbench.harness.targets.started import bundled_engine, commanded_server

                if self.serve_cmd:
                    started = commanded_server(
                        self._command(), next(iter(self.urls), None), self._client(workload), log
                    )
                else:
                    started = bundled_engine(self.engine(workload), self._client(workload), log)
                with started as server:
                    server.words = self.words()
                    yield server

    def _client(self, workload: Workload) -> ClientOptions:
        if self.simulate:
            return self.client
        client = client_for(workload, self.client, self.urls)
        if not self.is_external:
            check_bundled(workload, client.api)
        return client

    def _command(self) -> list[str]:
        """Values go in after the command is split into words, so none can add a word."""
        try:
            words = shlex.split(self.serve_cmd or "")
        except ValueError as error:
            raise BadInput(f"--serve-cmd cannot be split into words: {error}") from error
        named = {name.replace("-", "_") for word in words for name in _PLACEHOLDER.findall(word)}
        if not words or not shutil.which(words[0]):
            raise BadInput("--serve-cmd must begin with a program on the PATH; no shell runs it")
        if "port" not in named and not self.urls:
            raise BadInput("--serve-cmd needs {port} where the server's port goes, or --url to say where it listens")
        if name := min(named - set(self.settings) - {"port"}, default=None):
            raise BadInput(f"--serve-cmd has {{{name}}}, which has no values; give them like --vary {name}=1,2")
        if name := min(set(self.settings) - named, default=None):
            raise BadInput(f"{name} has values, but --serve-cmd has no {{{name}}} to put them in")
        values = self.settings | {"port": "{port}"}
        return [_PLACEHOLDER.sub(lambda match: as_text(values[match[1].replace("-", "_")]), word) for word in words]


@contextmanager
def engine_errors() -> Iterator[None]:
    try:
        yield
    except EngineError as error:
        raise (BadInput if isinstance(error, OptionError) else CbenchError)(str(error)) from error
