"""The `Encoder` protocol, its back ends and the feature cache.

To add a kind of input, implement `protocol.Encoder` in one module and add a line to `registry.ENCODERS`.
"""
