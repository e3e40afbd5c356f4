"""Loading a transformers model as an image or text encoder. The import of transformers is deferred."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch

from wardround.encoders.weights import compute_weights_digest, get_encoder_directory
from wardround.errors import EncoderError, WardroundError, format_list, summarize_error
from wardround.study import EncoderSpec, ImageSpec

# Tensors that no hidden state depends on, and that checkpoints with a task head often omit.
UNUSED_TENSOR_PATTERN = re.compile(r"(^|\.)(pooler|mask_token|num_batches_tracked)(\.|$)")
VOCABULARY_FILES = ("tokenizer.json", "vocab.*", "*.model")
# By modality: the attribute of its tower in a multimodal model, the tower's main input, and a noun for messages.
TOWERS = {"image": ("vision_model", "pixel_values", "images"), "text": ("text_model", "input_ids", "text")}


def load_encoder(spec: EncoderSpec) -> Any:
    """Load a new float32 copy on the CPU, in eval mode. Of a multimodal model, return the tower for `spec.kind`."""
    from transformers import AutoModel

    compute_weights_digest(spec)
    with wrap_loading_errors(spec), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)  # an unused part that the checkpoint lacks, such as a pooler, is initialized at random
        full_model, loading_info = AutoModel.from_pretrained(
            get_encoder_directory(spec),
            dtype=torch.float32,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=spec.feature_version > 1,  # reported by name below
        )
    tower_name, input_name, input_noun = TOWERS[spec.kind]
    # A T5 encoder that was saved alone has `is_encoder_decoder` false, but loads with a decoder.
    has_decoder = getattr(full_model.config, "is_encoder_decoder", False) or (
        hasattr(full_model, "encoder") and hasattr(full_model, "decoder")
    )
    model = full_model.get_encoder() if has_decoder else getattr(full_model, tower_name, full_model)
    if getattr(model, "main_input_name", input_name) != input_name:
        raise EncoderError(f"The encoder {spec.encoder!r} does not take {input_noun}. Choose one that does.")
    if spec.feature_version > 1:  # models of version 1 were trained on the seeded random values
        mismatched_names = [name for name, *_ in loading_info["mismatched_keys"]]
        _check_weights_loaded(spec, full_model, model, {*loading_info["missing_keys"], *mismatched_names})
    if hasattr(model.config, "mask_ratio"):
        model.config.mask_ratio = 0.0  # a masked autoencoder would otherwise hide random patches, even in eval mode
    return model.eval()


def load_frozen_encoder(spec: EncoderSpec, device: torch.device) -> Any:
    """Return the encoder on `device`. All callers share this copy, so none may modify it."""
    return _load_frozen_encoder(spec, compute_weights_digest(spec), device)


@lru_cache(maxsize=2)
def _load_frozen_encoder(spec: EncoderSpec, _weights: str, device: torch.device) -> Any:
    return load_encoder(spec).to(device).requires_grad_(False)


def load_tokenizer(spec: EncoderSpec) -> Any:
    """Load the encoder's tokenizer, with right padding. From `feature_version` 2, an empty vocabulary is an error."""
    from transformers import AutoTokenizer

    directory = get_encoder_directory(spec)
    error = EncoderError(
        f"The encoder {spec.encoder!r} has no tokenizer vocabulary ({', '.join(VOCABULARY_FILES)}), so every word "
        "would be an unknown token. Save its tokenizer to the same directory with `save_pretrained`."
    )
    if spec.feature_version > 1 and not any(any(directory.glob(pattern)) for pattern in VOCABULARY_FILES):
        raise error
    with wrap_loading_errors(spec):
        tokenizer = AutoTokenizer.from_pretrained(directory, trust_remote_code=False, padding_side="right")
    # Without a vocabulary, transformers builds a tokenizer of special tokens and at most a word-boundary marker.
    if spec.feature_version > 1 and len(tokenizer.get_vocab().keys() - tokenizer.all_special_tokens) <= 1:
        raise error
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def load_image_processor(spec: ImageSpec) -> Any:
    """Load the encoder's image processor from preprocessor_config.json or processor_config.json."""
    import transformers  # looking up a processor class may log a warning, so it happens in `wrap_loading_errors`

    directory = get_encoder_directory(spec)
    with wrap_loading_errors(spec):
        config, _ = transformers.ImageProcessingMixin.get_image_processor_dict(directory)
        # DINOv3's class needs torchvision. ViT's has the same options, and scales pixels identically.
        if config.get("image_processor_type", "").startswith("DINOv3ViT"):
            return transformers.ViTImageProcessor.from_dict(config)
        return transformers.AutoImageProcessor.from_pretrained(directory, trust_remote_code=False)


@contextmanager
def wrap_loading_errors(spec: EncoderSpec) -> Iterator[None]:
    """Silence transformers' warnings and progress bars, and convert any exception to `EncoderError`."""
    from transformers.utils import logging

    verbosity, has_progress_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except WardroundError:
        raise
    except Exception as error:  # transformers, tokenizers and safetensors each raise their own types
        remedy = "Install the missing library" if isinstance(error, ImportError) else "Download its files again"
        raise EncoderError(
            f"The encoder {spec.encoder!r} cannot be loaded ({summarize_error(error)}). "
            f"{remedy}, or choose another encoder."
        ) from error
    finally:
        logging.set_verbosity(verbosity)
        if has_progress_bars:
            logging.enable_progress_bar()


@contextmanager
def wrap_forward_errors(spec: EncoderSpec, inputs: str, remedy: str = "Choose another encoder.") -> Iterator[None]:
    """Convert any exception but `torch.OutOfMemoryError` to `EncoderError`. `inputs` describes the model's input."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # each architecture raises its own types
        raise EncoderError(
            f"The encoder {spec.encoder!r} failed on {inputs} ({summarize_error(error)}). {remedy}"
        ) from error


def _check_weights_loaded(spec: EncoderSpec, full_model: Any, encoder: Any, unloaded_names: Collection[str]) -> None:
    """Raise if transformers initialised a tensor of `encoder`, which is `full_model` or a submodule, at random."""
    tensor_ids = {id(tensor) for tensor in encoder.state_dict(keep_vars=True).values()}
    required_names = [
        name
        for name, tensor in full_model.state_dict(keep_vars=True).items()
        if id(tensor) in tensor_ids and not UNUSED_TENSOR_PATTERN.search(name)
    ]
    if missing_names := [name for name in required_names if name in unloaded_names]:
        raise EncoderError(
            f"The encoder {spec.encoder!r} would have random weights: {len(missing_names)} of its "
            f"{len(required_names)} tensors are missing from its safetensors files or have another shape than "
            f"config.json sets ({format_list(missing_names, 3)}). Save the {type(full_model).__name__} itself with "
            "`save_pretrained`, not a module that wraps it, or choose another encoder."
        )
