"""Backends that are found in DNS or Kubernetes, rather than listed."""
