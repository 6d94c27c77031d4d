"""`heads` and `evaluators` are common names for a user's own files, which Python then finds before our packages."""

import importlib.util
import sys
from pathlib import Path

from finetune.errors import FinetuneError


def refuse_hidden_packages() -> None:
    for name in ("heads", "evaluators"):
        spec = getattr(sys.modules.get(name), "__spec__", None) or importlib.util.find_spec(name)
        if spec is None:
            continue
        found = Path(spec.origin or next(iter(spec.submodule_search_locations or ()), name))
        if not (
            found.name == "__init__.py" and found.with_name("py.typed").exists() and found.with_name("base.py").exists()
        ):
            shown = found.parent if found.name == "__init__.py" else found
            raise FinetuneError(
                f"{shown} hides finetune's own package `{name}`. Rename it, such as to my_{shown.name}."
            )
