"""FedMME's network (its Algorithm 2): a tuned image encoder, projected frozen text features, and a linear head."""

from typing import Literal, Self, override

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from wardround.encoders.pretrained import PretrainedEncoder
from wardround.models.neural.augmentation import crop_and_jitter
from wardround.models.neural.branches import MAX_TOKENS, Branch, FrozenBranch, TunedImageBranch
from wardround.models.neural.network import FeatureBatch, Network, NetworkConfig
from wardround.study import Study

RESNET_CHANNELS = 64
BERT_MAX_TOKENS = 512


class FedMMEConfig(NetworkConfig):
    """The settings of FedMME's network.

    Attributes:
        tuning: Applies to the image encoder. The text encoder is always frozen.
        stem: "small" replaces the image encoder with a ResNet-18 for small images, trained from scratch.
        channels: The width of that ResNet's first stage.
        text_width: The width that the text features are projected to.
        augment: Crop, flip and jitter the training images.
        rotation: The maximum angle, in degrees, by which augmentation rotates them.
    """

    family = "fedmme"

    tuning: Literal["frozen", "lora", "full"] = "full"
    stem: Literal["usual", "small"] = "usual"
    channels: int = Field(RESNET_CHANNELS, ge=2, le=256)
    text_width: int = Field(128, ge=1, le=4096)
    augment: bool = False
    rotation: float = Field(0, ge=0, le=180)

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.stem == "small" and self.tuning != "full":
            raise ValueError(f'stem = "small" trains from scratch, so it needs tuning = "full", not "{self.tuning}"')
        if self.stem == "usual" and self.channels != RESNET_CHANNELS:
            raise ValueError(f'channels = {self.channels} needs stem = "small"; a pretrained encoder has a fixed width')
        if self.augment and self.tuning == "frozen":
            raise ValueError('augment = true needs tuning = "full" or "lora"; frozen features are computed once')
        if self.rotation and not self.augment:
            raise ValueError(f"rotation = {self.rotation:g} needs augment = true")
        return self

    @override
    def create_branch(self, backend: PretrainedEncoder, study_format: int) -> Branch:
        if backend.name != "image" or self.tuning == "frozen":
            return FrozenBranch(backend, BERT_MAX_TOKENS if study_format >= 2 else MAX_TOKENS)
        if self.stem == "small":
            return SmallResNetBranch(backend, self, study_format)
        return AugmentedImageBranch(backend, self)

    @override
    def create_module(self, study: Study) -> Network:
        return FedMMENetwork(study, self)


class AugmentedImageBranch(TunedImageBranch):
    """A tuned image encoder with optional augmentation during training."""

    def __init__(self, backend: PretrainedEncoder, config: FedMMEConfig) -> None:
        super().__init__(backend, config)
        self.config = config

    @property
    @override
    def is_capturable(self) -> bool:
        return super().is_capturable and not self.config.augment  # augmentation samples its parameters on the host

    @override
    def encode(self, inputs: dict[str, Tensor]) -> Tensor:
        images = self.normalize_pixels(inputs["pixels"])
        if self.training and self.config.augment:
            images = crop_and_jitter(images, self.config.rotation, self.normalize_images(images.new_zeros(1, 3, 1, 1)))
        return self.extract_features(images)

    def normalize_images(self, images: Tensor) -> Tensor:
        """Convert `images` (batch, 3, size, size) in [0, 1] to the encoder's input of the same shape."""
        return self.normalize_pixels(255 * images.permute(0, 2, 3, 1))


class SmallResNetBranch(AugmentedImageBranch):
    """ResNet-18 with a 3 × 3 stem and no pooling. The standard stem would reduce a 28 px image to 7 px."""

    def __init__(self, backend: PretrainedEncoder, config: FedMMEConfig, study_format: int) -> None:
        from transformers import ResNetConfig, ResNetModel

        Branch.__init__(self, backend)  # skips loading the pretrained weights
        widths = [config.channels * 2**stage for stage in range(4)]
        self.config, self.width, self.device_config = config, widths[-1], config.resolve_device_config()
        self.encoder = ResNetModel(
            ResNetConfig(embedding_size=widths[0], hidden_sizes=widths, depths=[2] * 4, layer_type="basic")
        )
        self.encoder.embedder.embedder.convolution = nn.Conv2d(3, widths[0], 3, padding=1, bias=False)
        self.encoder.embedder.pooler = nn.Identity()
        if study_format >= 2:
            # FedISCA's ResNet keeps PyTorch's default initialisation. transformers' has six times the variance, which
            # under BatchNorm divides the effective learning rate by six.
            for layer in self.encoder.modules():
                if isinstance(layer, nn.Conv2d):
                    layer.reset_parameters()


class FedMMENetwork(Network):
    """Eq. 5 to 7 of the paper. Without text, it is the ResNet-18 classifier of the paper's baselines.

    Attributes:
        log_prior: (labels,) added to the logits in the loss only, for logit adjustment.
    """

    log_prior: Tensor | float = 0.0

    def __init__(self, study: Study, config: FedMMEConfig) -> None:
        super().__init__(study, config)
        self.reduction = nn.Linear(self.widths["text"], config.text_width) if study.text else None
        width = self.widths.get("image", 0) + (config.text_width if study.text else 0)
        self.head = nn.Linear(width, len(study.labels))

    @property
    def image_branch(self) -> AugmentedImageBranch:
        branch = self.branches["image"]
        assert isinstance(branch, AugmentedImageBranch)
        return branch

    def forward(self, batch: FeatureBatch) -> Tensor:
        features = [batch.features["image"]] if "image" in batch.features else []
        if self.reduction:
            features.append(self.reduction(batch.features["text"]) * batch.has_note[:, None])
        return self.head(torch.cat(features, dim=1))

    @override
    def compute_loss(self, batch: FeatureBatch, targets: Tensor) -> Tensor:
        return cross_entropy(self(batch) + self.log_prior, targets)

    def classify_images(self, images: Tensor) -> Tensor:
        """Return the logits (batch, labels) of an image-only network for normalised `images` (batch, 3, size, size)."""
        return self.head(self.image_branch.extract_features(images))
