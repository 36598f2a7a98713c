"""Operators' own XDP programs, which run ahead of the balancer."""
