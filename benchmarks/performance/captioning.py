"""Generated reports against the usage in the model's card."""

import os
import time
from collections.abc import Callable
from functools import partial
from unittest import mock

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks.datasets import DATASETS
from benchmarks.harness import Options, Table, create_temporary_directory
from wardround.captioning.configuration import build_report_spec, get_model_directory
from wardround.captioning.generation import generate_reports
from wardround.captioning.local_backend import load_generator
from wardround.data.images import load_image, read_longest_side
from wardround.data.reader import read_records
from wardround.data.records import ImageSource
from wardround.encoders.device import get_device_config
from wardround.study import ReportSpec


def measure_captioning(options: Options) -> Table:
    """Generated reports.

    SmolVLM-256M, already loaded, writes up to 64 tokens on blood28's 28 px images. The advantage over "tiling off"
    shrinks with shorter reports, since the vision tower then takes most of the time.
    """
    yield ["Way", "Images", "Words a report", "CPU s an image", "Wall s an image", "Times wardround's CPU"]
    images = list(read_records(options.data_directory / DATASETS["blood28"].path).images[:64])
    spec = build_report_spec(None, "general", tiny=True, served=False, max_tokens=2 if options.quick else None)
    generate_stock = _load_stock_generator(spec)
    variants = {
        "wardround": (lambda sources: list(generate_reports(sources, spec).texts), options.get_repeat_count(64)),
        "The model card's usage, tiling off": (partial(generate_stock, tiling=False), 3),
        "The model card's usage": (partial(generate_stock, tiling=True), 1),
    }
    cpu_seconds = []
    with create_temporary_directory() as cache, mock.patch.dict(os.environ, WARDROUND_CACHE=str(cache)):
        load_generator(spec)
        for title, (generate, count) in options.select_cases(variants).items():
            cpu_start, wall_start = time.process_time(), time.perf_counter()
            reports = generate(images[:count])
            cpu_seconds.append((time.process_time() - cpu_start) / count)
            wall_seconds = (time.perf_counter() - wall_start) / count
            word_count = sum(len(report.split()) for report in reports) / count
            timings = (f"{value:.2f}" for value in (cpu_seconds[-1], wall_seconds, cpu_seconds[-1] / cpu_seconds[0]))
            yield [title, str(count), f"{word_count:.0f}", *timings]


def _load_stock_generator(spec: ReportSpec) -> Callable[..., list[str]]:
    """Float32, one image at a time. The card asks for eager attention; the faster default is used here."""
    processor = AutoProcessor.from_pretrained(get_model_directory(spec))
    model = AutoModelForImageTextToText.from_pretrained(get_model_directory(spec), dtype=torch.float32)
    model.to(get_device_config().device)
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": spec.prompt}]}]
    prompt = processor.apply_chat_template(messages, add_generation_prompt=True)

    def generate(sources: list[ImageSource], tiling: bool) -> list[str]:
        reports = []
        for source in sources:
            image = Image.fromarray(load_image(source, read_longest_side(source)))
            inputs = processor(text=prompt, images=[image], do_image_splitting=tiling, return_tensors="pt")
            tokens = model.generate(**inputs.to(model.device), max_new_tokens=spec.max_tokens)
            reports.append(processor.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
        return reports

    return generate
