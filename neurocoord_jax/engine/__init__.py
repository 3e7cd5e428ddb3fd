"""Stepping runs to their ends: one step, its checks, its adjoint, and the back ends that repeat it."""
