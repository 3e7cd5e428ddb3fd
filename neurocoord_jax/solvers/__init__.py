"""Ways to take one step of a system, and to choose its length."""
