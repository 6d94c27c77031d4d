"""Reads a table as it is, for a plugin's task that knows its own columns."""

import json
from collections.abc import Iterator

from finetune.reading.column_names import list_columns
from finetune.reading.columns import choose_columns
from finetune.reading.inputs import Input
from finetune.reading.reader import Reader, Reading, Stream, group_column
from finetune.schema import Json, Row


class TableReader(Reader):
    """A row's columns are under `fields`. Its `text` is what the hold-out keeps together."""

    def stream(self, data: Input, known: Json, labelled: bool) -> Stream:
        table, settings = data.table(*known.get("columns", ())), data.settings
        texts = choose_columns(table, settings.text_column or (), "--text-column")
        group = group_column(table, settings, known)

        def rows() -> Iterator[Row]:
            for place, cells in table.entries():
                text = json.dumps([cells[name] for name in texts or table.columns], default=str)
                row = {"fields": cells, "text": text, "origin": str(place)} | ({} if labelled else {"cells": cells})
                yield row | ({"group": str(cells[group])} if group else {})

        return rows(), {"columns": table.columns, "text": texts}

    def describe(self, reading: Reading) -> str:
        return f"the columns {list_columns(reading.decided['columns'])}"
