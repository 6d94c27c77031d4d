"""Files and tables to the rows of each task. Nothing here imports torch."""
