"""Transports move the messages of `wardround.federation`: in one process, as files, or over the network."""
