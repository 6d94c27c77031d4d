"""Tuning a decoder on pairs of a chosen and a rejected answer, by direct preference optimisation (DPO)."""
