"""Ways to repeat the one step over many runs. Each gives the results of `reference`, up to rounding."""
