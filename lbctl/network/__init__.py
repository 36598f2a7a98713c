"""The kernel's links, routes and neighbours, and from them the next hop to each backend."""
