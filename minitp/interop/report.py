"""What the compiler's pass has done. This file does not import the compiler, which takes seconds."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .graphs import Outcome

OUTCOMES: "list[Outcome]" = []


@dataclass(frozen=True)
class FusionReport:
    fused: "list[Outcome]"
    unfused: "list[Outcome]"

    def __repr__(self) -> str:
        total = len(self.fused) + len(self.unfused)
        if not total:
            return (
                "backend='minitp' has met no all-gather or reduce-scatter yet. A graph is compiled at its first call."
            )
        lines = [f"Fused {len(self.fused)} of {total} all-gathers and reduce-scatters."]
        for each in self.fused + self.unfused:
            what = f"{each.direction} {each.collective} of {each.tensor}" + f" in {each.module}" * bool(each.module)
            fate = f"fused with {each.matmuls} matmul{'s' * (each.matmuls > 1)}"
            lines.append(f"  {what}: {f'NOT fused, because {each.why_not}' if each.why_not else fate}")
        return "\n".join(lines)


def fusion_report(clear: bool = False) -> FusionReport:
    """Each collective that `torch.compile(backend="minitp")` has met on this rank: fused, or why not.

    With `clear`, the next report has only the graphs that are compiled after this one.
    """
    report = FusionReport([each for each in OUTCOMES if not each.why_not], [each for each in OUTCOMES if each.why_not])
    if clear:
        OUTCOMES.clear()
    return report
