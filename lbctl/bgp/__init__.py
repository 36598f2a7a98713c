"""What runs in ExaBGP's processes. Those outlast an upgrade, and start the launcher and the relay
by these names, which therefore never change."""
