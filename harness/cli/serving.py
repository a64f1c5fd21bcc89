"""`cbench serve` and `cbench calibrate`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from cbench.harness.cli.terminal import TerminalProgress, err, tell
from cbench.harness.client.http.address import is_loopback
from cbench.harness.formatting import percent
from cbench.harness.options.engine import EngineFlags, given_settings
from cbench.harness.options.server_log.study import with_server_log
from cbench.harness.options.study import StudyOptions
from cbench.harness.options.target import TargetFlags
from cbench.harness.options.workload import parsed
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
    target: TargetFlags,
    engine: EngineFlags,
    duration: Annotated[str, typer.Option(metavar="TIME", help="About how long to send load.")] = "2m",
) -> None:
    """Fit a cost profile for --simulate to a server at --url, or to the bundled engine.

    With --url, say how the server is set up with --token-budget and --max-seqs, or with --server-log.
    """
    from cbench.harness.calibration.calibrate import calibrate as calibrate_study

    options = StudyOptions(target=target, settings=given_settings(engine))
    options = with_server_log(options, TerminalProgress().log, "calibrate")
    choice, duration_s = options.choice(), parsed("--duration", duration, parse_duration)
    error = calibrate_study(choice, file, duration_s, TerminalProgress().log).source.held_out_error
    if "steps" in error:
        tell(
            f"On {error['steps']:,.0f} steps that it was not fitted to, the profile's error is "
            f"{percent(error['median'])} at the median and {percent(error['p95'])} at p95, "
            f"and {error['total']:+.1%} in total time."
        )
    else:
        tell(
            f"On {error['requests']:,.0f} requests that it was not fitted to, the profile's error is "
            f"{error['median_tpot']:+.1%} in median TPOT and {error['median_ttft']:+.1%} in median TTFT."
        )
    tell(f"Wrote {file}; use it with --simulate {file}", "bold")
