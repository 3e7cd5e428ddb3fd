"""The closed loop, its solver, single runs and sweeps."""
