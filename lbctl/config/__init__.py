"""The configuration file: its schema, reading it, and editing it."""
