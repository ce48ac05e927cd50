"""A result as sentences and tables, for the terminal, the report, Word, CSV files and pandas alike."""

from mpc_service.contract.results.summary.document import MADE_UP
from mpc_service.contract.results.summary.sentences import facts, heading, plan_of
from mpc_service.contract.results.summary.table import INTERVAL, Table
from mpc_service.contract.results.summary.tables import effect_name, effects_of, tables_of

__all__ = ["INTERVAL", "MADE_UP", "Table", "effect_name", "effects_of", "facts", "heading", "plan_of", "tables_of"]
