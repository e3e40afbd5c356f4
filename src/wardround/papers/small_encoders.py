"""Untrained encoders of OmniMed-FL's two architectures, small enough for a CPU to train from scratch."""

from pathlib import Path

from transformers import DistilBertConfig, DistilBertModel, ViTConfig, ViTModel

from wardround.encoders.loading import load_tokenizer
from wardround.models.neural.network import fork_seeded_rng
from wardround.storage import write_directory_atomically
from wardround.study import ImageSpec, TextSpec

WIDTH, LAYERS, HEADS, IMAGE_SIZE = 64, 2, 2, 64


def create_small_image_encoder(directory: Path) -> ImageSpec:
    """Write a small ViT to `directory` unless it exists, and return its spec."""
    if not directory.is_dir():
        config = ViTConfig(
            hidden_size=WIDTH,
            intermediate_size=4 * WIDTH,
            num_hidden_layers=LAYERS,
            num_attention_heads=HEADS,
            image_size=IMAGE_SIZE,
        )
        with fork_seeded_rng(0), write_directory_atomically(directory) as temporary_path:
            ViTModel(config).save_pretrained(temporary_path)
    return ImageSpec(encoder=str(directory), size=IMAGE_SIZE)


def create_small_text_encoder(directory: Path, tokenizer_spec: TextSpec) -> TextSpec:
    """Write a small DistilBERT with the tokenizer of `tokenizer_spec` to `directory` unless it exists."""
    if not directory.is_dir():
        tokenizer = load_tokenizer(tokenizer_spec)
        config = DistilBertConfig(
            vocab_size=len(tokenizer), dim=WIDTH, hidden_dim=4 * WIDTH, n_layers=LAYERS, n_heads=HEADS
        )
        with fork_seeded_rng(0), write_directory_atomically(directory) as temporary_path:
            DistilBertModel(config).save_pretrained(temporary_path)
            tokenizer.save_pretrained(temporary_path)
    return TextSpec(encoder=str(directory))
