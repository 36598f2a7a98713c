"""Tests the path from a balancer to its backends, and names the step that is broken."""
