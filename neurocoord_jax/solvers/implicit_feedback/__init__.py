"""The default method: implicit in the feedback, so that sliding is exact, and explicit in everything else."""
