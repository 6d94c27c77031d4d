"""Writing a folder that others load without this toolkit."""

from finetune.exporting.exporter import export

__all__ = ["export"]
