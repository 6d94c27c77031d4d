"""What is known of a run before its task is."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from finetune.data.tables import Table, read_table
from finetune.data.text_files import read_text
from finetune.errors import FinetuneError
from finetune.model.pretrained import architecture_of
from finetune.model.upstream import pretrained_location
from finetune.settings import ReadingSettings, RunSettings


@dataclass
class Sample:
    settings: RunSettings

    @property
    def path(self) -> str:
        return str(self.settings.train)

    @cached_property
    def text(self) -> str:
        return read_text(self.path, self.settings.encoding)

    @cached_property
    def table(self) -> Table | None:
        """None if the file is no table."""
        try:
            return open_table(self.path, self.settings)
        except FinetuneError:
            return None

    @cached_property
    def architecture(self) -> Literal["encoder", "decoder", "encoder-decoder"]:
        return architecture_of(pretrained_location(str(self.settings.model), verify=False))


def open_table(path: str, settings: ReadingSettings, *known_columns: str | None) -> Table:
    """A first row that holds a column's name, as asked for or as known from training, is a header."""
    names = (*(settings.text_column or ()), settings.label_column, *known_columns)
    return read_table(
        path,
        header=settings.header,
        delimiter=settings.delimiter,
        encoding=settings.encoding,
        known_columns=[name for name in names if name and not name.isdigit()],
    )
