"""The control API as its users see it: the shapes of its answers, and a client."""
