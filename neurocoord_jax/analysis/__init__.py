"""Statistics, comparisons, guarantees and plots."""
