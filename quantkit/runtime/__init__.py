"""Lowers a QDQ graph to fused steps, gives each to a backend, and runs them."""
