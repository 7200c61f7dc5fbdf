"""Argument parsing and rendering. Decides nothing."""
