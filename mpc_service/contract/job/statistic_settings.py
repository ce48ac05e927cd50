"""What a job says of each statistic that it asks for."""

from typing import Annotated

from pydantic import Field

from mpc_service.contract.job.declarations import ColumnName, Section, one_message
from mpc_service.contract.members.roster import Name


class StatisticSettings(Section):
    """One statistic that a job asks for. `contract.stats.kinds` has the kinds."""

    kind: Name
    column: Annotated[ColumnName | tuple[ColumnName, ColumnName] | None, one_message("name a column, or list 2")] = None
    by: ColumnName | None = None
    at: Annotated[list[Annotated[float, Field(ge=0.01, le=0.99)]], Field(min_length=1, max_length=9)] | None = None

    @property
    def measured(self) -> list[str]:
        """The features that the statistic summarises. Survival curves have none, since they are of the label."""
        if self.kind == "survival":
            return []
        return [self.column] if isinstance(self.column, str) else list(self.column or [])

    @property
    def thousandths(self) -> list[int]:
        """The levels of the quantiles, in thousandths. The default is the quartiles."""
        return [round(1000 * share) for share in self.at or [0.25, 0.5, 0.75]]

    @property
    def description(self) -> str:
        """The statistic in words, such as "the mean of age, by ward"."""
        text = f"the {self.kind} of {' and '.join(self.measured) or 'rows'}"
        if self.kind == "quantiles":
            percentages = ", ".join(f"{level / 10:g}%" for level in self.thousandths)
            text += f" at {percentages}"
        if self.by:
            text += f", by {self.by}"
        return text
