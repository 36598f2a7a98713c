"""The daemon's part in a fleet."""
