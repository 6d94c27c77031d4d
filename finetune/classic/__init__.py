"""The classic calling convention, translated to `Trainer`."""
