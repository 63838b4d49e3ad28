"""A matplotlib figure that needs neither pyplot nor a backend to appear in a notebook."""

import io

from matplotlib.figure import Figure


class NotebookFigure(Figure):
    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=100)
        return buffer.getvalue()

    def __repr__(self) -> str:
        return "<Figure>"  # nbval compares this text, and the size in pixels depends on how many lanes were used
