"""The commands that start the bundled engine for its own sake."""

import os
from pathlib import Path
from typing import Annotated

import typer

from cbench.harness.cli.terminal import TerminalProgress, err, tell
from cbench.harness.client.address import is_loopback
from cbench.harness.errors import BadInput
from cbench.harness.formatting import percent
from cbench.harness.options.engine import EngineFlags, given_settings
from cbench.harness.options.workload import parsed
from cbench.harness.results.folder import write_json
from cbench.harness.targets.choice import engine_errors
from cbench.harness.targets.engine_options import engine_options
from cbench.harness.workload.spec.units import parse_duration


def serve(
    engine: EngineFlags,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(metavar="KEY", help="Require this bearer token. Default: CBENCH_API_KEY.")
    ] = None,
) -> None:
    """Serve the bundled engine with an OpenAI-style API."""
    from cbench.engine.checkpoint import find_checkpoint
    from cbench.engine.server.app import serve as serve_engine
    from cbench.engine.server.ipc import Launch

    options, api_key = engine_options(given_settings(engine)), api_key or os.environ.get("CBENCH_API_KEY")
    if not api_key and not is_loopback(host):
        tell(
            f"Warning: anyone who can reach {host} can use this server. Set --api-key to require a key.", "yellow", err
        )

    def on_ready(bound: int) -> None:
        tell(f"Serving {options.model} at http://{f'[{host}]' if ':' in host else host}:{bound}/v1", "bold")

    with engine_errors():
        launch = Launch(options.model_dump(), find_checkpoint(options))
        tell(f"Loading {options.model}…", "dim", err)
        serve_engine(launch, host, port, on_ready, api_key)


def calibrate(
    file: Annotated[Path, typer.Option("--out", metavar="FILE", help="The cost profile to write.")],
    engine: EngineFlags,
    duration: Annotated[str, typer.Option(metavar="TIME", help="How long to time steps.")] = "2m",
) -> None:
    """Time real steps of the bundled engine, and fit a cost profile for --simulate."""
    from cbench.harness.studies.calibrate import calibrate as fit_profile

    options, budget_s = engine_options(given_settings(engine)), parsed("--duration", duration, parse_duration)
    if file.exists():
        raise BadInput(f"--out {file} exists, and nothing is overwritten; name a new file")
    file.parent.mkdir(parents=True, exist_ok=True)
    profile = fit_profile(options, budget_s, TerminalProgress().log)
    write_json(file, profile)
    error = profile["source"]["held_out_error"]
    tell(
        f"On {error['steps']:,.0f} steps that it was not fitted to, the profile's error is {percent(error['median'])} "
        f"at the median and {percent(error['p95'])} at p95, and {error['total']:+.1%} in total time."
    )
    tell(f"Wrote {file}; use it with --simulate {file}", "bold")
