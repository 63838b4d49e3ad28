"""Options that several commands share."""

from typing import Annotated

import typer

from ..model.planning import Microbatches, check_microbatches

Json = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on standard output.")]
Regather = Annotated[
    bool, typer.Option("--regather", help="Save memory in ring and async: gather each input again in backward.")
]


def parse_microbatches(text: str) -> Microbatches:
    if text == "auto":
        return "auto"
    check_microbatches(int(text) if text.isdecimal() and len(text) < 10 else text)
    return int(text)
