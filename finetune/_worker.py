"""The program of each process that `--processes` starts."""

import sys
from pathlib import Path

from finetune.launcher import work
from finetune.runs import run

if __name__ == "__main__":
    sys.exit(work(Path(sys.argv[1]), run))
