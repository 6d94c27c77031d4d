"""The options of `finetune serve`."""

from dataclasses import dataclass

from finetune.settings.options import Settings, option

KEY_VARIABLE = "FINETUNE_API_KEY"


@dataclass(frozen=True, kw_only=True)
class ServingSettings(Settings):
    """Serving"""

    host: str = option("127.0.0.1", "the address to listen on; 0.0.0.0 is all of the machine's", metavar="ADDRESS")
    port: int = option(8000, "0 takes a free one", least=0, most=65535)
    max_body: int = option(1_000_000, "the most bytes in a request", least=1)
    max_inputs: int = option(256, "the most inputs in a request", least=1)
    max_queue: int = option(1024, "the most inputs that may wait; requests beyond that are refused", least=1)
