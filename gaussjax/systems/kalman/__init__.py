"""The recursions behind `StateSpaceModel`."""
