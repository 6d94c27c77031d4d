"""A module for each way in which data is stored."""
