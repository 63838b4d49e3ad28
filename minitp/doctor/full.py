"""Run every job unattended, each with a deadline, and keep a report of them on disk as they finish."""

import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from .jobs import JOBS, SKIPPED

_TOTAL_SECONDS, _JOB_SECONDS = 870.0, 150.0  # so that it ends within 15 minutes, whatever hangs
_LONGEST_OUTPUT = 20_000


@dataclass(frozen=True)
class Outcome:
    name: str
    status: str  # passed, failed, skipped or not run
    seconds: float
    output: str

    def headline(self) -> str:
        reason = f": {self.output.splitlines()[-1]}" if self.status != "passed" and self.output else ""
        return f"{self.status:8} {self.name:16} {self.seconds:5.1f} s{reason}"


def run_all(report: Path, on_outcome: Callable[[Outcome], None]) -> list[Outcome]:
    gpus, jobs = torch.cuda.device_count(), dict[str, list[str] | str]()
    for name, (needed, _) in JOBS.items():
        too_few = f"it needs {'a GPU' if needed == 1 else 'two GPUs'}, and torch finds {gpus}"
        jobs[name] = [sys.executable, "-u", "-m", "minitp.doctor.jobs", name] if gpus >= needed else too_few
    return run_jobs(jobs, report, on_outcome, _TOTAL_SECONDS, _JOB_SECONDS)


def run_jobs(
    jobs: Mapping[str, list[str] | str], report: Path, on_outcome: Callable[[Outcome], None], total: float, each: float
) -> list[Outcome]:
    """A job is a command, or the reason why it is skipped."""
    try:
        report.touch(exist_ok=False)
    except FileExistsError:
        raise FileExistsError(f"{report} exists already. Choose another name with --report.") from None
    deadline, outcomes = time.monotonic() + total, []
    for name, job in jobs.items():
        left = deadline - time.monotonic()
        if isinstance(job, str):
            outcomes.append(Outcome(name, "skipped", 0.0, job))
        elif left < min(each, 10):
            outcomes.append(Outcome(name, "not run", 0.0, f"no time was left. To run it: python {' '.join(job[1:])}"))
        else:
            outcomes.append(_run(name, job, min(each, left)))
        report.write_text(_format_report(outcomes, len(jobs)), encoding="utf-8")
        on_outcome(outcomes[-1])
    return outcomes


def tally(outcomes: list[Outcome]) -> str:
    return ", ".join(f"{count} {status}" for status, count in Counter(each.status for each in outcomes).items())


def _run(name: str, command: list[str], seconds: float) -> Outcome:
    start = time.monotonic()
    with tempfile.TemporaryFile() as file:  # not a pipe, which a rank stuck in the driver would hold open
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=subprocess.STDOUT)
        try:
            code, ending = process.wait(seconds), ""
        except subprocess.TimeoutExpired:
            code, ending = 1, f"\nIt was stopped after {seconds:.0f} s."
        finally:
            process.kill()  # its ranks notice, and end themselves
        file.seek(0)
        output = (file.read().decode(errors="replace")[-_LONGEST_OUTPUT:].rstrip() + ending).strip()
    if code < 0:
        output += f"\nIt was ended by signal {-code}."
    status = {0: "passed", SKIPPED: "skipped"}.get(code, "failed")
    return Outcome(name, status, time.monotonic() - start, output.replace(f"{Path.home()}/", "~/"))


def _format_report(outcomes: list[Outcome], planned: int) -> str:
    lines = [f"minitp doctor --full: {len(outcomes)} of {planned} jobs. {tally(outcomes)}.", ""]
    lines += [outcome.headline() for outcome in outcomes]
    for outcome in outcomes:
        if outcome.status in ("passed", "failed"):
            lines += ["", f"==== {outcome.name}: {outcome.status}", outcome.output]
    return "\n".join(lines) + "\n"
