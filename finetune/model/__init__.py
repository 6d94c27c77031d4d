"""The upstream, the sequential model, padding-free execution and saving."""
