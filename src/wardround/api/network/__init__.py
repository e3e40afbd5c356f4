"""The commands of `wardround.network`."""
