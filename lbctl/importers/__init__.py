"""Turns the configuration of an IPVS balancer into lbctl's, and lists what did not carry over."""
