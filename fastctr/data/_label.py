"""What a label's cell means."""

from dataclasses import dataclass

from ._sql import FALSE, TRUE, Connection, cleaned, number, row, text
from ._table import Table


@dataclass(frozen=True, kw_only=True)
class Label:
    """With `positive`, that value is 1 and any other is 0. With `regression`, a label is its number."""

    column: str
    positive: str | None
    regression: bool

    @classmethod
    def fit(
        cls, connection: Connection, table: Table, key: str | int | None, positive: object, regression: bool
    ) -> "Label":
        if key is None and "label" not in table.columns and table.columns[0] != "c0":
            raise ValueError(f"name the label, one of the columns {', '.join(table.columns)}")
        column = table._name(key if key is not None else "label" if "label" in table.columns else 0)
        if table._sparse and column != "label":
            raise ValueError(f"a {table.layout['format']} row starts with its label, so name none")
        if positive is not None:
            if regression:
                raise ValueError("a regression has no positive label")
            (cell,) = row(connection, f"SELECT {cleaned('$1')}", str(positive).strip())
        label = cls(column=column, positive=None if positive is None else cell or "", regression=regression)
        label.check(connection, table)
        if not regression:
            c = table._cell(column)
            ones, seen, zero, minus = row(
                connection,
                f"""SELECT bool_or({label.value(table)} = 1), list({c} ORDER BY {c})[:10],
                    bool_or({number(c)} = 0), bool_or({number(c)} = -1)
                FROM (SELECT DISTINCT {c} FROM rows)""",
            )
            where = f"{table._origin.name}: the label {column!r}"
            if positive is not None and not ones:
                raise ValueError(f"{where} is never {positive!r}. It holds {', '.join(seen)}")
            if positive is None and zero and minus:
                raise ValueError(f"{where} holds both -1 and 0: name the positive value, or mend the labels")
        return label

    def value(self, table: Table) -> str:
        """SQL for the label, which is NULL where it cannot be read."""
        c = table._cell(table._exactly(self.column))
        if self.regression:
            return f"CASE WHEN abs({number(c)}) < 3e38 THEN {number(c)} END"
        if self.positive is not None:
            return f"(lower({c}) = lower({text(self.positive)}))::INTEGER"
        return f"""CASE WHEN {number(c)} = 1 THEN 1 WHEN {number(c)} IN (0, -1) THEN 0
            WHEN lower({c}) IN {TRUE} THEN 1 WHEN lower({c}) IN {FALSE} THEN 0 END"""

    def check(self, connection: Connection, table: Table) -> None:
        unread = f"FROM rows WHERE ({self.value(table)}) IS NULL"
        index, cell = row(connection, f"SELECT min(i), arg_min_null({table._cell(self.column)}, i) {unread}")
        if index is None:
            return
        if cell is None:
            raise table._error(index, f"the label {self.column!r} is empty")
        wanted = "0/1, -1/1, true/false or yes/no: name the positive value, or ask for regression"
        wanted = "a finite number" if self.regression else wanted
        raise table._error(index, f"the label {self.column!r} is {cell!r}, which is not {wanted}")
