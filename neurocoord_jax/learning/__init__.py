"""Expert data, training and tuning."""
