"""Reports from a transformers model on this machine."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoConfig, AutoModelForImageTextToText, AutoProcessor

from wardround.captioning.configuration import compute_model_digest, create_unsupported_model_error, get_model_directory
from wardround.captioning.generator import ReportGenerator
from wardround.captioning.smolvlm import SMOLVLM_MODEL_TYPES, SmolVlmGenerator
from wardround.data.records import ImageSource
from wardround.data.values import to_object_array
from wardround.encoders.device import DeviceConfig, get_device_config
from wardround.encoders.image_inference import iter_decoded_batches
from wardround.encoders.loading import wrap_loading_errors
from wardround.encoders.workers import OomBatchSplitter
from wardround.errors import EncoderError
from wardround.study import EncoderSpec, ReportSpec


def iter_local_replies(sources: Sequence[ImageSource], spec: ReportSpec, unbatched: bool) -> Iterator[dict[int, str]]:
    """Yield batches of replies by index in `sources`. With `unbatched`, the batch size is 1."""
    generator, start = load_generator(spec), 0
    generate = OomBatchSplitter(
        lambda batch: to_object_array(generator.generate_replies([Image.fromarray(image) for image in batch]))
    )
    for pixels in iter_decoded_batches(sources, spec.size, 1 if unbatched else generator.batch_size):
        try:
            with torch.inference_mode():
                replies = generate(pixels.numpy())
        except (ValueError, RuntimeError, TypeError, IndexError) as error:
            raise EncoderError(
                f"The model {spec.model!r} failed on images of {spec.size} px ({error}). "
                "Check the prompt, or choose another model."
            ) from error
        yield dict(enumerate(replies, start))
        start += len(replies)


def load_generator(spec: ReportSpec) -> ReportGenerator:
    """Load the model of `spec` on the default device, with the generator for its family."""
    with wrap_loading_errors(EncoderSpec(encoder=spec.model)):
        directory = get_model_directory(spec)
        config = AutoConfig.from_pretrained(directory, trust_remote_code=False)
        if type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            raise create_unsupported_model_error(spec)
        model = _load_model(directory, compute_model_digest(spec), get_device_config())
        processor = AutoProcessor.from_pretrained(directory, trust_remote_code=False)
    generator_class = SmolVlmGenerator if model.config.model_type in SMOLVLM_MODEL_TYPES else ReportGenerator
    return generator_class(model, processor, spec)


@lru_cache(maxsize=1)
def _load_model(directory: Path, _weights: str, device_config: DeviceConfig) -> Any:
    model = AutoModelForImageTextToText.from_pretrained(
        directory, dtype=device_config.dtype, use_safetensors=True, trust_remote_code=False
    )
    return model.to(device_config.device).eval()
