"""Collects evidence: runs the server and the probe, and reads and writes files."""
