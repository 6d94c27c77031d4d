"""Where a run reports: the terminal, the log and the metrics file."""
