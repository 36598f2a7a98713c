"""Health checks: the probes, and the monitor that runs them."""
