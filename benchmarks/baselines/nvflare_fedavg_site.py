"""The training script of each site in NVFLARE's FedAvg."""

import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from filelock import FileLock
from safetensors.torch import save

from wardround.encoders.device import get_device_config
from wardround.encoders.image_inference import normalize_pixels
from wardround.encoders.loading import load_encoder
from wardround.study import ImageSpec

SPEC = ImageSpec(encoder="microsoft/resnet-18", size=64)
BATCH_SIZE, LEARNING_RATE = 64, 0.01


class ResNet(torch.nn.Module):
    def __init__(self, class_count: int) -> None:
        super().__init__()
        self.backbone = load_encoder(SPEC).to(memory_format=torch.channels_last)
        self.head = torch.nn.Linear(self.backbone.config.hidden_sizes[-1], class_count)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        inputs = F.interpolate(normalize_pixels(pixels, SPEC), SPEC.size, mode="bilinear")
        with get_device_config().autocast():
            return self.head(self.backbone(inputs).pooler_output.flatten(1)).float()


def train_epoch(model: ResNet, pixels: torch.Tensor, targets: torch.Tensor) -> None:
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, momentum=0.9, fused=True)
    model.train()
    for batch in torch.randperm(len(targets)).split(BATCH_SIZE):
        rotated = pixels[batch].rot90(int(torch.randint(4, ())), dims=(1, 2))
        F.cross_entropy(model(rotated), targets[batch]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 5)
        optimizer.step()
        optimizer.zero_grad()


def main(directory: Path, class_count: int) -> None:
    import nvflare.client as flare

    flare.init()
    model, shard = ResNet(class_count), np.load(directory / f"{flare.get_site_name()}.npz")
    pixels, targets = torch.from_numpy(shard["pixels"]), torch.from_numpy(shard["targets"])
    while flare.is_running():
        received = flare.receive()
        if flare.get_site_name() == "site-1" and received.current_round:
            (directory / "checkpoint.tmp").write_bytes(
                save({name: tensor.contiguous() for name, tensor in received.params.items()})
            )
            (directory / "checkpoint.tmp").rename(directory / f"round-{received.current_round:04}.safetensors")
        model.load_state_dict(received.params)
        with FileLock(directory / "training.lock"):  # sites differ in size, so one at a time on all cores is fastest
            train_epoch(model, pixels, targets)
        flare.send(flare.FLModel(params=model.state_dict(), meta={"NUM_STEPS_CURRENT_ROUND": len(targets)}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
