"""Ways of attracting the VIPs' traffic to this balancer."""
