"""The balancer's programs and maps: the only code that writes to them."""
