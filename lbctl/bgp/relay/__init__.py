"""ExaBGP's API process. It remembers what stands while daemons come and go.

It uses the standard library alone, to start quickly and stay small.
"""
