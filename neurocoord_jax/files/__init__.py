"""Scenario files, presets, weights and results."""
