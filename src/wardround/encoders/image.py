"""The back end of a study's `[image]` section. The code that needs torch is in `image_inference`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, override

import numpy as np

from wardround.data.records import ImageSource, Records
from wardround.encoders.pooling_config import IMAGE_POOLING, PoolingConfig
from wardround.encoders.preprocessing import get_native_size, has_image_processor
from wardround.encoders.pretrained import FeatureBatches, PretrainedEncoder
from wardround.encoders.weights import DEFAULT_IMAGE_WEIGHTS, compute_weights_digest, get_encoder_directory
from wardround.errors import DataError
from wardround.log import get_logger
from wardround.seeds import create_rng
from wardround.study import ImageSpec, Study, compute_json_digest

if TYPE_CHECKING:
    from wardround.encoders.device import DeviceConfig

logger = get_logger(__name__)

BASIS_DIRECTORY = Path(__file__).parent / "bases"


class ImageEncoder(PretrainedEncoder):
    """Encodes one image file or array per record. Every record has one."""

    spec: ImageSpec
    block_name = "image"
    is_optional = False
    budget_weight = 0.7
    width_setting = "image_width"
    exact_pooling = IMAGE_POOLING
    private_pooling = IMAGE_POOLING
    default_weights = DEFAULT_IMAGE_WEIGHTS
    progress_label = "Encoding images"

    def __init__(self, study: Study, name: str) -> None:
        assert study.image
        self.name, self.spec, self.identity, self.input_size = name, study.image, study.image, study.image.size
        self.is_private = study.privacy.level == "private"

    @override
    def read_values(self, records: Records) -> np.ndarray:
        if records.images is None:
            raise DataError(f"{records.source} has no images, which the study needs. Name their column with --image.")
        return records.images

    @override
    def get_presence(self, values: np.ndarray) -> np.ndarray:
        return np.ones(len(values), bool)

    @override
    def get_basis_path(self) -> Path:
        """Return the path of the model's principal axes on synthetic images.

        The axes are shipped because an eigendecomposition may differ between machines. Adding or changing a file
        requires a new `version` of the private method.
        """
        digest = compute_json_digest([compute_weights_digest(self.spec), self.private_pooling.serialize()])
        return BASIS_DIRECTORY / f"{digest[:16]}.safetensors"

    @override
    def run_model(
        self, values: Sequence[ImageSource], pooling: PoolingConfig, device_config: "DeviceConfig | None" = None
    ) -> FeatureBatches:
        from wardround.encoders.image_inference import encode_images

        return encode_images(values, self.spec, pooling, device_config)

    @override
    def create_probe(self) -> np.ndarray:
        # Sharp edges and an odd size make the features sensitive to the resampling filter.
        y, x = np.mgrid[:75, :91]
        channels = [x * 255 // 90, (x // 7 + y // 5) % 2 * 200, ((x - 40) ** 2 + (y - 30) ** 2) // 9 % 256]
        return np.stack(channels, axis=-1).astype(np.uint8)

    @override
    def create_validation_values(self) -> list[np.ndarray]:
        return list(np.random.default_rng(0).integers(0, 256, (2, self.spec.size, self.spec.size, 3), np.uint8))

    @override
    def create_samples(self, count: int) -> list[np.ndarray]:
        from wardround.synthetic.notes import CLASSES
        from wardround.synthetic.xrays import draw_xray

        rng = create_rng(0, "hardware")
        return [draw_xray(CLASSES[index % len(CLASSES)], rng).image for index in range(count)]

    @override
    def read_native_settings(self) -> dict[str, Any]:
        return {"size": get_native_size(self.spec) or self.spec.size}

    @override
    def validate(self) -> None:
        super().validate()
        if not has_image_processor(get_encoder_directory(self.spec)):
            logger.warning(
                f"The encoder {self.spec.encoder!r} has no image processor configuration, so pixels are normalised "
                "with ImageNet's mean and standard deviation. To use others, save its processor to that directory."
            )
