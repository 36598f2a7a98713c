"""The daemon's core: inputs, the plan made from them, and the reconciler that applies it."""
