"""Inference-only implementations of the default encoders' architectures. Their hidden states match transformers'."""
