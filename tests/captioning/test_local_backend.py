"""The transformers back end: the real SmolVLM, in process and behind a server, and a tiny Llama 3.2 Vision."""

import os
import shutil
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

import wardround
from wardround.captioning.configuration import build_report_spec, get_model_directory
from wardround.captioning.generation import generate_reports
from wardround.captioning.generator import ReportGenerator
from wardround.captioning.local_backend import load_generator
from wardround.data.options import Purpose
from wardround.data.reader import read_study_records
from wardround.encoders.dataset import EncodedDataset
from wardround.errors import EncoderError
from wardround.models.neural.network import fork_seeded_rng
from wardround.study import DEFAULT_REPORT_MODEL, ReportSpec

pytestmark = [pytest.mark.network, pytest.mark.slow]

QUESTION = "What colour is the shape? Answer in one word."


def draw_disc(colour, size=28):
    image = Image.new("RGB", (size, size), "white")
    ImageDraw.Draw(image).ellipse((size // 5, size // 5, 4 * size // 5, 4 * size // 5), fill=colour)
    return image


@pytest.fixture
def discs(tmp_path):
    np.savez(tmp_path / "discs.npz", train_images=np.stack([draw_disc("red"), draw_disc("blue")]))
    return tmp_path / "discs.npz"


def test_describe_with_smolvlm_recognizes_a_small_image(discs):
    red, blue = wardround.describe(discs, prompt=QUESTION, max_tokens=8)["report"].str.lower()
    assert "red" in red and "blue" in blue


def save_tiny_smolvlm(directory):
    """SmolVLM's architecture, processor and chat template, with small random weights and a tile of 128 px."""
    from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

    source_directory = get_model_directory(ReportSpec(model=DEFAULT_REPORT_MODEL, prompt=QUESTION))
    config, processor = AutoConfig.from_pretrained(source_directory), AutoProcessor.from_pretrained(source_directory)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config.vision_config.update(sizes | {"image_size": 128, "initializer_range": 0.5})
    config.text_config.update(sizes | {"num_key_value_heads": 1, "head_dim": 8, "initializer_range": 0.5})
    processor.image_seq_len, processor.image_processor.max_image_size = 4, {"longest_edge": 128}
    with fork_seeded_rng(0):
        AutoModelForImageTextToText.from_config(config, dtype=torch.float32).save_pretrained(directory)
    processor.save_pretrained(directory)
    return str(directory)


@torch.inference_mode()
def test_smolvlm_generator_matches_unbatched_generate(tmp_path, monkeypatch):
    monkeypatch.setenv("WARDROUND_PRECISION", "float32")
    generator = load_generator(ReportSpec(model=save_tiny_smolvlm(tmp_path), prompt=QUESTION, size=128, max_tokens=6))
    assert type(generator) is not ReportGenerator
    images = [draw_disc(colour, 128) for colour in ("red", "blue", "black")]

    def generate_tokens(image, **options):
        inputs = generator.build_inputs(
            [image], {"type": "text", "text": QUESTION}, {"type": "image"}, do_image_splitting=False, do_resize=False
        )
        return generator.model.generate(**inputs, max_new_tokens=6, **options)[
            0, inputs["input_ids"].shape[1] :
        ].tolist()

    eos_token_id = generate_tokens(images[0])[2]  # so that the first row leaves the batch early
    generator.eos_token_ids = torch.tensor(eos_token_id, device=generator.model.device)
    expected = [
        [token for token in generate_tokens(image, eos_token_id=eos_token_id) if token != eos_token_id]
        for image in images
    ]
    assert len(expected[0]) < len(expected[2]) and expected[1] != expected[2]
    assert generator.generate_replies(images) == generator.processor.batch_decode(expected, skip_special_tokens=True)


def save_tiny_llama(directory):
    import transformers as tf
    from tokenizers import Tokenizer, models, pre_tokenizers

    special_tokens = ["<pad>", "<|begin_of_text|>", "<eos>", "<unk>", "<|python_tag|>"]
    words = [*special_tokens, *(f"w{index}" for index in range(59)), "<|image|>"]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    names = dict(zip(("pad_token", "bos_token", "eos_token", "unk_token"), special_tokens, strict=False))
    tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=backend, extra_special_tokens=words[-1:], **names)
    template = (
        "{{ bos_token }}{% for part in messages[0].content %}"
        "{{ '<|image|>' if part.type == 'image' else part.text }}{% endfor %}"
    )
    pixels = tf.MllamaImageProcessorPil(size={"height": 28, "width": 28})
    tf.MllamaProcessor(pixels, tokenizer, chat_template=template).save_pretrained(directory)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    vision = {"attention_heads": 2, "num_global_layers": 1, "image_size": 28, "intermediate_layers_indices": [0]}
    text = {"vocab_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "cross_attention_layers": [1]}
    text |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = tf.MllamaConfig(
        vision_config=sizes | vision | {"vision_output_dim": 32}, text_config=sizes | text, image_token_index=64
    )
    with fork_seeded_rng(0):
        model = tf.MllamaForConditionalGeneration(config)
        # A new model ignores images: its cross-attention gates are 0, and its image features are small.
        for name, parameter in model.named_parameters():
            if name.endswith("attn_gate"):
                parameter.data.fill_(3)
            elif any(part in name for part in ("patch_embedding", "projector.weight", "v_proj", "o_proj", "lm_head")):
                parameter.data.normal_()
    model.generation_config.do_sample = True  # as in the published model
    model.save_pretrained(directory)
    return str(directory)


def test_generate_reports_supports_llama_vision_and_pins_its_files(tmp_path, monkeypatch):
    monkeypatch.setenv("WARDROUND_PRECISION", "float32")
    spec = build_report_spec(save_tiny_llama(tmp_path / "llama"), "w1 w2 w3", tiny=True, served=False, max_tokens=8)
    images = [np.array(draw_disc("red")), np.zeros((28, 28, 3), np.uint8)]
    batched = generate_reports(images, spec).texts.tolist()
    assert all(batched) and batched[0] != batched[1]

    moved_directory = shutil.move(tmp_path / "llama", tmp_path / "moved")
    monkeypatch.setenv("WARDROUND_REPORT_MODEL", str(moved_directory))
    monkeypatch.setenv("WARDROUND_CACHE", str(tmp_path / "empty"))
    assert [generate_reports([image], spec).texts[0] for image in images] == batched
    (moved_directory / "chat_template.jinja").write_text("{{ messages }}")
    with pytest.raises(EncoderError, match="other files than the study pins"):
        generate_reports(images, spec)


def test_describe_rejects_a_model_that_is_not_image_text_to_text(discs, tiny_encoders, tmp_path):
    encoder = shutil.copytree(tiny_encoders["image_encoder"], tmp_path / "encoder")
    (encoder / "preprocessor_config.json").write_text("{}")
    for model in (tiny_encoders["text_encoder"], str(encoder)):
        with pytest.raises(EncoderError, match="Name a vision-language model"):
            wardround.describe(discs, model=model)


def test_describe_with_smolvlm_behind_transformers_serve(discs, tmp_path):
    # The real weights, with tiling turned off in a copy of the processor: seventeen tiles take a CPU a minute.
    source_directory, directory = (
        get_model_directory(ReportSpec(model=DEFAULT_REPORT_MODEL, prompt=QUESTION)),
        tmp_path / "smolvlm",
    )
    directory.mkdir()
    for path in source_directory.iterdir():
        if path.name == "preprocessor_config.json":
            (directory / path.name).write_text(path.read_text().replace('splitting": true', 'splitting": false'))
        else:
            (directory / path.name).symlink_to(path)
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", str(directory)]
    options = ["--host", "127.0.0.1", "--port", str(port), "--device", "cpu", "--dtype", "float32"]
    log = tmp_path / "server.log"
    with log.open("w") as output:
        server = subprocess.Popen(
            command + options, stdout=output, stderr=output, env=os.environ | {"HF_HUB_OFFLINE": "1"}
        )
    try:
        deadline = time.monotonic() + 300
        while "Uvicorn running" not in log.read_text():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        url = f"http://127.0.0.1:{port}/v1"
        red, blue = wardround.describe(discs, model=str(directory), server=url, prompt=QUESTION, max_tokens=4)["report"]
    finally:
        server.kill()
        server.wait()
    assert "red" in red.lower() and "blue" in blue.lower()


@pytest.mark.parametrize(("level", "expected_batch_sizes"), [("open", [2]), ("private", [1, 1])])
def test_read_values_does_not_batch_reports_at_the_private_level(
    discs, tmp_path, monkeypatch, level, expected_batch_sizes
):
    spec, batch_sizes = (
        ReportSpec(model=save_tiny_smolvlm(tmp_path / "model"), prompt=f"{level} {QUESTION}", size=128),
        [],
    )
    generator_class = type(load_generator(spec))
    monkeypatch.setattr(
        generator_class,
        "generate_replies",
        lambda self, images: batch_sizes.append(len(images)) or ["a disc"] * len(images),
    )
    study = wardround.Study(labels=("a", "b"), text={"reports": spec}, privacy={"level": level})
    records = read_study_records(discs, study, purpose=Purpose.PREDICTION)
    assert EncodedDataset(records, study).get_presence("text").all()
    assert batch_sizes == expected_batch_sizes


def test_generate_reports_splits_a_batch_that_exhausts_gpu_memory(tmp_path, monkeypatch):
    def generate_replies(_, images):
        if len(images) > 2:
            raise torch.OutOfMemoryError
        return [f"grey {image.getpixel((0, 0))[0]}" for image in images]

    spec = ReportSpec(model=save_tiny_smolvlm(tmp_path / "model"), prompt=QUESTION, size=128)
    monkeypatch.setattr(type(load_generator(spec)), "generate_replies", generate_replies)
    images = [np.full((8, 8), value, np.uint8) for value in range(5)]
    assert generate_reports(images, spec).texts.tolist() == [f"grey {value}" for value in range(5)]
