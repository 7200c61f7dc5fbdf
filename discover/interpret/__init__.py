"""Turns evidence into answers. Pure: no file, clock, environment or platform is read here."""
