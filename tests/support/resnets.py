"""A small convolutional encoder, which has BatchNorm buffers and no linear layer."""


def write_resnet(directory, widths=(8,)):
    """Save a ResNet with one block for each of `widths`, and return its path as a string."""
    from transformers import ResNetConfig, ResNetModel

    from wardround.models.neural.network import fork_seeded_rng

    with fork_seeded_rng(0):
        config = ResNetConfig(
            embedding_size=widths[0], hidden_sizes=list(widths), depths=[1] * len(widths), layer_type="basic"
        )
        ResNetModel(config).save_pretrained(directory)
    return str(directory)
