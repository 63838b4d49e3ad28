"""The `minitp` command."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from . import __version__
from .profiling._bench import format_case, run_benchmark
from .ranks import RankError
from .ranks._devices import cores, say
from .ranks._launch import MOST_RANKS

__all__ = ["main"]

_app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
_Json = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on standard output.")]


def _show_version(asked: bool) -> None:
    if asked:
        print(f"minitp {__version__}")
        raise typer.Exit


@_app.callback()
def _minitp(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """From naive tensor parallelism to async-TP."""


@_app.command("lab", context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def _lab(context: typer.Context) -> None:
    """Open the course in this folder in JupyterLab. Other options, such as --port=9000, go to JupyterLab."""
    tour = Path("notebooks", "00_tour.ipynb")
    if not tour.is_file():
        raise FileNotFoundError(f"there is no {tour} here. Run this in the folder that you cloned minitp into.")
    options = ["--ServerApp.ip=127.0.0.1", f"--LabApp.default_url=/lab/tree/{tour}"]
    if os.geteuid() == 0:  # as in most containers and rented machines
        options.append("--allow-root")
    os.execv(sys.executable, [sys.executable, "-m", "jupyterlab", *options, *context.args])


@_app.command("bench")
def _bench(
    quick: Annotated[bool, typer.Option("--quick", help="Fewer rounds: under a minute.")] = False,
    ranks: Annotated[int, typer.Option(min=2, max=MOST_RANKS, help="How many ranks.")] = 2,
    as_json: _Json = False,
) -> None:
    """Time the stages and the fused ops, beside the same work with no communication."""

    def show(case: dict[str, Any]) -> None:
        print(format_case(case) + "\n", file=sys.stderr if as_json else sys.stdout, flush=True)

    if ranks > cores():
        say(f"{ranks} ranks will take turns on {cores()} cores, so these times do not show what overlap gains.")
    report = run_benchmark(ranks, quick, show)
    if as_json:
        print(json.dumps(report, indent=2))


def main() -> None:
    try:
        _app(prog_name="minitp")
    except (OSError, ValueError, RankError) as error:
        sys.exit(f"minitp: {error}")
