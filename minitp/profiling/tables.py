"""Tables of text. Whatever changes from run to run is marked with ~, and nbval masks nothing else."""

from collections.abc import Mapping, Sequence

from .trace import Trace


def noisy(value: float, unit: str, decimals: int = 1) -> str:
    """A measurement that will differ next time, such as `~1.5 ms`."""
    return f"~{value:.{decimals}f} {unit}"


def decimals_for(trace: Trace) -> int:
    """Of a time in milliseconds."""
    return 1 if trace.time >= 0.01 else 3


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """The first column is aligned left, and the others right."""
    # Leave measurements room to grow, or a slow run would move the header and the exact columns.
    widths = [
        max(12 if cell.startswith("~") else len(cell) for cell in column) for column in zip(header, *rows, strict=True)
    ]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in (header, *rows)
    )


def summary_table(traces: Mapping[str, Trace]) -> str:
    """A row for each trace, and a last line that says what kind of number these are, and on what hardware."""
    rows = []
    for name, trace in traces.items():
        seconds = trace.time, trace.compute_time, trace.exposed_communication
        times = [noisy(1e3 * each, "ms", decimals_for(trace)) for each in seconds]
        cells = [*times, f"{trace.bytes:,}", noisy(trace.peak_memory / 2**20, "MiB")]
        rows.append([name, *(cell.removeprefix("~" * (trace.kind == "modelled")) for cell in cells)])
    table = format_table(["", "time", "compute", "exposed comm.", "bytes received", "peak memory"], rows)
    labelled: dict[str, list[str]] = {}
    for name, trace in traces.items():
        labelled.setdefault(trace.label(), []).append(name)
    footers = [label if len(labelled) == 1 else f"{', '.join(names)}: {label}" for label, names in labelled.items()]
    return "\n".join([table, *footers])
