"""Checks that an example's gradient does not depend on what it is collated with."""
