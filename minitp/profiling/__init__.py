"""Where a rank's time goes: traces, timelines and tables."""

from ..ranks._ledger import Span
from ._plots import plot_timelines
from ._profile import profile
from ._tables import summary_table
from ._trace import RankSummary, Trace

__all__ = ["RankSummary", "Span", "Trace", "plot_timelines", "profile", "summary_table"]
