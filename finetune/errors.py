"""What the toolkit raises on purpose."""


class FinetuneError(Exception):
    """A problem that the user can mend. The message names the cause and the remedy."""


class Paused(Exception):
    """Training stopped on request, with a checkpoint from which it continues exactly."""

    exit_status = 75  # EX_TEMPFAIL in sysexits.h: try again later
