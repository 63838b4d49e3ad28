"""A run's losses so far, and their plot."""

from dataclasses import dataclass, field
from pathlib import Path

from ..figures.style import new_figure

_BLUE, _VERMILION = "#0072B2", "#D55E00"  # from Okabe and Ito's palette, like the timelines


@dataclass
class History:
    losses: list[float] = field(default_factory=list)  # of step 1, step 2, ..., each before its update
    validation: dict[int, float] = field(default_factory=dict)  # by the number of updates made

    @property
    def step(self) -> int:
        return len(self.losses)

    def plot(self, path: Path, title: str) -> None:
        figure = new_figure(7, 4)
        axes = figure.subplots()
        marker = "." if self.step == 1 else ""
        axes.plot(range(1, self.step + 1), self.losses, color=_BLUE, linewidth=1, marker=marker, label="training")
        axes.plot(
            *zip(*self.validation.items(), strict=True), "o--", color=_VERMILION, markersize=4, label="validation"
        )
        axes.set(xlabel="step", ylabel="cross-entropy (nats per token)")
        axes.set_title(title, loc="left", fontsize=9, wrap=True)
        axes.locator_params(axis="x", integer=True)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
        figure.savefig(path, dpi=120)
