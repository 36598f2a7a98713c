"""The agent, which prepares a backend to receive a balancer's packets."""
