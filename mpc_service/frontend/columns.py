"""Fills in each column's declaration from what all the parties publish, and collects the faults."""

import math
from typing import Any

from mpc_service.contract.job import Job
from mpc_service.contract.levels import fold, level_key, level_order
from mpc_service.contract.parsing import near
from mpc_service.contract.schema import Column, Schema

Spec = dict[str, Any]


class Columns:
    def __init__(self, job: Job, schemas: dict[str, Schema]) -> None:
        self._data = job.data
        self._schemas = schemas
        self.faults: list[tuple[str, str]] = []
        self.notes: list[str] = []

    def features(self) -> dict[str, Spec | None]:
        specs = {name: feature.model_dump() for name, feature in (self._data.features or {}).items()} or self._rest()
        return {name: self._completed(f"data.features.{name}", name, spec) for name, spec in specs.items()}

    def label(self) -> Spec | None:
        spec = self._completed("data.label", self._data.label.column, self._data.label.model_dump())
        if spec and spec.pop("other", False):
            self.faults.append(("data.label.values", "the schemas leave out rare values of the label; list them all"))
        return spec

    def _rest(self) -> dict[str, Spec]:
        """Every column but the label and those excluded, with the type that the parties give it."""
        names = {fold(name): name for schema in reversed(self._schemas.values()) for name in schema.columns}
        order = dict.fromkeys(fold(name) for schema in self._schemas.values() for name in schema.columns)
        for name in self._data.exclude:
            if fold(name) not in names:
                self.faults.append(("data.exclude", f"no party has a column {name!r}{near(name, names.values())}"))
        left_out = {fold(name) for name in [*self._data.exclude, self._data.label.column]}
        specs: dict[str, Spec] = {}
        for name in (names[key] for key in order if key not in left_out):
            types = {party: column.type for party, schema in self._schemas.items() if (column := schema.find(name))}
            kinds = set(types.values()) - {"empty"}
            if kinds <= {"text"}:
                self.notes.append(f"The column {name!r} was left out: it is empty, or text with few repeated values.")
            elif len(kinds) == 1 or kinds == {"category", "text"}:
                specs[name] = (
                    {"type": min(kinds), "other": "text" in kinds} if "category" in kinds else {"type": min(kinds)}
                )
            else:
                told = ", ".join(f"{kind} at {party}" for party, kind in types.items())
                message = f"column {name!r} is {told}; declare the features, or add it to data.exclude"
                self.faults.append(("data.features", message))
        if not specs and not self.faults:
            self.faults.append(("data.features", "no column is left to learn from; declare some"))
        return specs

    def _completed(self, key: str, name: str, spec: Spec) -> Spec | None:
        found = {party: schema.find(name) for party, schema in self._schemas.items()}
        if lacking := [party for party, column in found.items() if column is None]:
            hint = near(name, self._schemas[lacking[0]].columns)
            mend = "correct the name" if self._data.features or key == "data.label" else "add it to data.exclude"
            self.faults.append((key, f"there is no column {name!r} at {', '.join(lacking)}; {mend}{hint}"))
            return None
        columns = {party: column for party, column in found.items() if column and column.type != "empty"}
        if odd := [party for party, column in columns.items() if (column.type == "array") != (spec["type"] == "array")]:
            self.faults.append((f"{key}.type", f"column {name!r} is {columns[odd[0]].type} at {odd[0]}; use that type"))
            return None
        for field in {"number": ["range"], "array": ["range", "shape"], "category": ["values"]}.get(spec["type"], []):
            if spec.get(field) is not None:
                continue
            silent = [party for party, column in columns.items() if getattr(column, field) is None]
            if len(silent) == len(columns) or (silent and not spec.get("other")):
                where = ", ".join(silent or found)
                message = f"column {name!r} has no published {field} at {where}; check its type, or declare this"
                self.faults.append((f"{key}.{field}", message))
            else:
                spec |= self._pooled(field, list(columns.values()), spec)
        for party, column in columns.items():
            if math.prod(column.shape or []) != math.prod(spec.get("shape") or []):
                message = f"column {name!r} has the shape {column.shape} at {party}; make them agree"
                self.faults.append((f"{key}.shape", message))
        return spec

    def _pooled(self, field: str, columns: list[Column], spec: Spec) -> Spec:
        if field == "range":
            ends = [end for column in columns for end in column.range or ()]
            return {"range": (min(ends), max(ends))}
        if field == "shape":
            return {"shape": columns[0].shape}
        missing = {level_key(code) for code in self._data.missing}
        spelt = {level_key(value): value for column in reversed(columns) for value in column.values or []}
        values = sorted((value for key, value in spelt.items() if key not in missing), key=level_order)
        return {"values": values, "other": spec.get("other") or any(column.other for column in columns)}
