"""The closed loop as a system to be solved: its rate, its events, its links and what is measured of it."""
