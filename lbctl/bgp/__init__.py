"""Announces VIPs through ExaBGP, which runs apart from the daemon and can outlive it."""
