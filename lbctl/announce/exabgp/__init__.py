"""Announces by BGP: the daemon's side of a supervised ExaBGP, whose side is lbctl.bgp."""
