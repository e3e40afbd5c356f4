"""Greedy generation with any transformers image-text-to-text model.

All images have one size and one prompt, so no row is padded: a report depends on its batch only through rounding.
"""

from typing import Any

from PIL import Image

from wardround.encoders.device import DeviceConfig
from wardround.study import ReportSpec

MAX_BATCH_SCALE = 8


class ReportGenerator:
    """Uses the model's own processor and `generate`. A subclass optimizes one model family."""

    cpu_batch_size = 8

    def __init__(self, model: Any, processor: Any, spec: ReportSpec) -> None:
        self.model, self.processor, self.spec = model, processor, spec
        # On CUDA a decoding step is bound by kernel launches, so it takes about as long for many rows as for few.
        is_cuda = model.device.type == "cuda"
        self.batch_scale = DeviceConfig(model.device, model.dtype).get_batch_scale() if is_cuda else 1
        self.batch_size = self.cpu_batch_size * min(self.batch_scale, MAX_BATCH_SCALE)

    def generate_replies(self, images: list[Image.Image]) -> list[str]:
        """Return the model's reply to `spec.prompt` for each image."""
        inputs = self.build_inputs(images, {"type": "image"}, {"type": "text", "text": self.spec.prompt})
        tokens = self.model.generate(**inputs, max_new_tokens=self.spec.max_tokens, do_sample=False, num_beams=1)
        prompt_length = 0 if self.model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
        return self.processor.batch_decode(tokens[:, prompt_length:], skip_special_tokens=True)

    def build_inputs(self, images: list[Image.Image], *content: dict[str, str], **options: Any) -> Any:
        """Return one user message with `content` for each image, on the model's device. `options` go to `processor`."""
        messages = [{"role": "user", "content": list(content)}]
        text = self.processor.apply_chat_template(messages, add_generation_prompt=True)
        has_bos_token = text.startswith(self.processor.tokenizer.bos_token or "\0")
        inputs = self.processor(
            text=[text] * len(images),
            images=[[image] for image in images],
            add_special_tokens=not has_bos_token,
            return_tensors="pt",
            **options,
        )
        return inputs.to(self.model.device, self.model.dtype)
