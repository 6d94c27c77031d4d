"""Sphinx's settings. The site's sources are the repository's own pages, so links work in both places."""

import io
import os
import re
import shutil
from contextlib import redirect_stdout, suppress
from dataclasses import is_dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType

from sphinx.application import Sphinx

from finetune import __version__
from finetune.cli import main
from finetune.cli.flags import titled_options
from finetune.settings import options

project, release = "finetune", __version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "README"
include_patterns = ["*.md", "docs", "docs/**", "examples", "examples/README.md"]
myst_heading_anchors = 3
smartquotes = False  # it would turn a flag's two hyphens into a dash
default_role = "code"
autodoc_member_order = "bysource"
autodoc_typehints = "none"
napoleon_use_ivar = True
autodoc_inherit_docstrings = False
html_theme = "furo"
html_show_copyright = html_copy_source = False

MOST_USED = ("train", "resume", "load", "inspect", "export", "report", "Trainer", "Predictor", "Model", "Upstream")

os.environ["COLUMNS"] = "100"  # the width of argparse's help


def contents(title: str, pages: list[str]) -> str:
    return "\n```{toctree}\n:hidden:\n" + (f":caption: {title}\n" if title else "") + "\n".join(pages) + "\n```\n"


def sidebar(readme: str) -> str:
    """A section for each row of the README's table of pages."""
    rows = re.findall(r"^\| (.+?) \| (\[.+) \|$", readme.partition("## Manual")[2], re.M)
    return "".join(contents(title, re.findall(r"\]\((.+?)\)", links)) for title, links in rows)


def task_pages(page: str) -> str:
    return contents("", list(dict.fromkeys(re.findall(r"\]\((tasks/.+?\.md)\)", page))))


def help_of(*command: str) -> str:
    with redirect_stdout(io.StringIO()) as printed, suppress(SystemExit):
        main([*command, "--help"])
    return printed.getvalue()


def command_reference(_: str) -> str:
    names = re.findall(r"^    (\w+)", help_of(), re.M)
    return "".join(f"\n## finetune {name}\n\n```text\n{help_of(name)}```\n" for name in names)


def directive(package: ModuleType, name: str) -> str:
    named, path = getattr(package, name), f"{package.__name__}.{name}"
    if not isinstance(named, type):
        return f".. autofunction:: {path}"
    inherited = "\n   :inherited-members:" * (name == "Predictor")
    # A data class's fields are its interface, with or without a docstring.
    return f".. autoclass:: {path}\n   :members:" + ("\n   :undoc-members:" if is_dataclass(named) else inherited)


def api_reference(_: str) -> str:
    lines = []
    for package in map(import_module, ("finetune", "finetune.compat", "heads", "evaluators")):
        lines += [f"## {package.__name__}", package.__doc__]
        for name in dict.fromkeys([*(name for name in MOST_USED if name in package.__all__), *package.__all__]):
            lines.append(f"```{{eval-rst}}\n{directive(package, name)}\n```")
    return "\n" + "\n\n".join(lines) + "\n" + option_reference()


def option_reference() -> str:
    lines = [
        "\n## Options\n",
        "`finetune.train` takes all of these as keyword arguments. `Trainer` takes those from *Steps and learning "
        "rates* on. A default of `None` is chosen for the run, or means that the option is off.",
    ]
    shown = None
    for part in reversed(options.RunSettings.__bases__):
        for title, option in titled_options(part):
            if title != shown:
                lines.append(f"\n### {title}\n\n| Option | Default | Meaning |\n|---|---|---|")
                shown = title
            lines.append(f"| `{option.name}` | `{option.default!r}` | {option.metadata['help']} |")
    return "\n".join(lines) + "\n"


GENERATED = {"README": sidebar, "docs/tasks": task_pages, "docs/commands": command_reference, "docs/api": api_reference}


def add_generated(app: Sphinx, name: str, source: list[str]) -> None:
    if name in GENERATED:
        source[0] += GENERATED[name](source[0])


def add_index(app: Sphinx, error: Exception | None) -> None:
    if error is None:
        shutil.copy(Path(app.outdir, "README.html"), Path(app.outdir, "index.html"))


def setup(app: Sphinx) -> None:
    app.connect("source-read", add_generated)
    app.connect("build-finished", add_index)
