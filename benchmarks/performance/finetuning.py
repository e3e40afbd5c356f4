"""Fine-tuning OmniMed-FL's whole model."""

from collections.abc import Callable

import numpy as np
import torch
from torch import nn

from benchmarks.datasets import DATASETS
from benchmarks.harness import Options, Table, create_temporary_directory
from wardround.data.images import load_image
from wardround.data.options import DataOptions
from wardround.data.reader import read_study_records
from wardround.encoders.dataset import EncodedDataset
from wardround.encoders.device import get_device_config
from wardround.encoders.image_inference import normalize_pixels
from wardround.encoders.loading import load_encoder, load_tokenizer
from wardround.methods.protocol import Aggregate, Site
from wardround.methods.registry import build_method
from wardround.methods.training import Trainer
from wardround.models.neural.cuda_graphs import WARMUP_CALLS
from wardround.models.neural.fusion import FUSION_RULES, build_mlp_head
from wardround.models.neural.omnimed import compute_anti_collapse_loss
from wardround.papers.omnimed import REFERENCE
from wardround.papers.procedures import compute_nominal_traffic
from wardround.serialization import strip_prefix
from wardround.study import MethodSpec, Privacy, Study
from wardround.synthetic.hospitals import write_dataset_a
from wardround.synthetic.notes import CLASSES
from wardround.transports.in_process import run_federation

BATCH_SIZE, SITE_COUNT = 16, 3


def measure_step(options: Options) -> Table:
    """One fine-tuning step.

    OmniMed-FL's whole model at batch 16. Most of the step is ViT's matrix products, so the gain depends on bfloat16.
    """
    study, batch_size = _build_study(tuning="full"), 2 if options.quick else BATCH_SIZE
    with create_temporary_directory() as directory:
        dataset = EncodedDataset(read_study_records(write_dataset_a(directory / "data", BATCH_SIZE), study), study)
        settings = build_method(study).settings
        trainer = Trainer(settings.build(study).train(), Site("benchmark", dataset), settings)
        batch = np.random.default_rng(0).choice(len(dataset), batch_size, replace=False)
        # item() waits for a GPU to finish.
        functions = [lambda step=step: step(batch).item() for step in (_build_stock_step(dataset), trainer.run_step)]
        warmup_count = WARMUP_CALLS + 1 if get_device_config().device.type == "cuda" else 1
        for function in functions * warmup_count:
            function()
        stock_seconds, seconds = options.measure_interleaved(*functions, repeat_count=3)
    yield ["", "Seconds"]
    yield ["Plain PyTorch: float32, notes padded to 128 tokens, default AdamW", f"{stock_seconds:.3g}"]
    yield [f"wardround: {get_device_config().precision}, notes padded to the longest, fused AdamW", f"{seconds:.3g}"]
    yield ["Faster by", f"{stock_seconds / seconds:.1f}×"]


def measure_round(options: Options) -> Table:
    """One fine-tuning round.

    `fedavg` on OmniMed-FL's whole model, at three sites of 16 chest5 records. Nominal traffic is the paper's equation
    3.
    """
    record_count = 4 if options.quick else BATCH_SIZE
    study = _build_study(rounds=1, local_epochs=1, batch_size=record_count, **REFERENCE.settings)
    path = options.data_directory / DATASETS["chest5, images and notes"].path
    dataset = EncodedDataset(read_study_records(path, study, DataOptions.from_keywords(text="note_a")), study)
    shards = np.random.default_rng(0).choice(len(dataset), (SITE_COUNT, record_count), replace=False)
    method = build_method(study)
    costs = run_federation(
        method, {f"site-{index}": dataset.take(shard) for index, shard in enumerate(shards, 1)}
    ).costs
    parameters = strip_prefix("model", method.initialize_state(Aggregate()).tensors)
    parameter_count = sum(tensor.size for tensor in parameters.values())
    counts = parameter_count, costs.bytes_up + costs.bytes_down, compute_nominal_traffic(SITE_COUNT, 1, parameter_count)
    yield ["Parameters", "Serialised bytes", "Nominal bytes", "Time", "Peak memory"]
    yield [*(f"{count:,}" for count in counts), f"{costs.seconds:.0f} s", f"{costs.peak_memory_bytes / 2**30:.1f} GiB"]


def _build_study(**settings: object) -> Study:
    method = MethodSpec(name="fedavg", **settings)
    return Study(
        labels=CLASSES, image=REFERENCE.image, text=REFERENCE.text, method=method, privacy=Privacy(level="open")
    )


def _build_stock_step(dataset: EncodedDataset) -> Callable[[np.ndarray], torch.Tensor]:
    """Return the paper's training step in plain PyTorch, with its inputs already on the device."""
    device, image_spec, text_spec = get_device_config().device, dataset.study.image, dataset.study.text
    assert image_spec and text_spec and dataset.raw_records.images is not None
    vit, bert, fusion = load_encoder(image_spec), load_encoder(text_spec), FUSION_RULES["concat"]()
    image_projection, text_projection = nn.Linear(768, 512), nn.Linear(768, 256)
    head = build_mlp_head(fusion.width, len(CLASSES))
    model = nn.ModuleList([vit, bert, image_projection, text_projection, fusion, head]).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=0.01)
    images = np.stack([load_image(source, image_spec.size) for source in dataset.raw_records.images])
    pixels = normalize_pixels(torch.from_numpy(images).to(device), image_spec).contiguous()
    notes = dataset.prepare_records().notes.tolist()
    tokens = load_tokenizer(text_spec)(
        notes, padding="max_length", truncation=True, max_length=128, return_tensors="pt"
    )
    token_ids, mask = tokens["input_ids"].to(device), tokens["attention_mask"].to(device)
    targets = torch.from_numpy(dataset.targets).to(device)

    def run_step(batch: np.ndarray) -> torch.Tensor:
        image = image_projection(vit(pixel_values=pixels[batch]).last_hidden_state.mean(dim=1))
        text = text_projection(bert(input_ids=token_ids[batch], attention_mask=mask[batch]).last_hidden_state[:, 0])
        loss = compute_anti_collapse_loss(head(fusion(text, image)), targets[batch], diversity_weight=1)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return run_step
