"""The models, written natively for each framework with the same attribute names."""
