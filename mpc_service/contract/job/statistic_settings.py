"""What a job says of each statistic that it asks for."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from mpc_service.contract.job.fields import ColumnName, Section, added_key, one_message
from mpc_service.contract.levels import fold
from mpc_service.contract.members.roster import Name

TABLE_COLUMNS = 50  # The most that one baseline table describes.


class StatisticSettings(Section):
    """One statistic that a job asks for. `contract.stats.kinds` has the kinds."""

    kind: Name
    column: Annotated[ColumnName | tuple[ColumnName, ColumnName] | None, one_message("name a column, or list 2")] = None
    by: ColumnName | None = None
    at: Annotated[list[Annotated[float, Field(ge=0.01, le=0.99)]], Field(min_length=1, max_length=9)] | None = None
    columns: Annotated[list[ColumnName], Field(min_length=1, max_length=TABLE_COLUMNS)] | None = added_key()

    @property
    def measured(self) -> list[str]:
        """The features that the statistic summarises. Curves over time have none, since they are of the label."""
        if self.kind in ("survival", "incidence"):
            return []
        if self.columns:
            return list(self.columns)
        return [self.column] if isinstance(self.column, str) else list(self.column or [])

    @property
    def thousandths(self) -> list[int]:
        """The levels of the quantiles, in thousandths. The default is the quartiles."""
        return [round(1000 * share) for share in self.at or [0.25, 0.5, 0.75]]

    @property
    def description(self) -> str:
        """The statistic in words, such as "the mean of age, by ward"."""
        text = f"the {self.kind} of {' and '.join(self.measured) or 'rows'}"
        if self.kind == "table_one":
            text = f"a baseline table of {', '.join(self.measured)}"
        if self.kind == "incidence":
            text = "the cumulative incidence of each cause"
        if self.kind == "quantiles":
            percentages = ", ".join(f"{level / 10:g}%" for level in self.thousandths)
            text += f" at {percentages}"
        if self.by:
            text += f", by {self.by}"
        return text

    @model_validator(mode="after")
    def _lists_columns_for_a_table(self) -> Self:
        if self.kind != "table_one":
            if self.columns:
                raise ValueError("columns is for kind: table_one; give column")
            return self
        if self.column or not self.columns:
            raise ValueError("table_one takes columns, a list like [age, sex], and no column")
        names = [fold(name) for name in [*self.columns, self.by] if name]
        if len(set(names)) < len(names):
            raise ValueError("name each column once, either in columns or as by")
        return self
