"""A tiny random model of each supported encoder family, saved with its processor or tokenizer."""

import json
import string

import torch
import transformers as tf
from tokenizers import Tokenizer, models, pre_tokenizers, processors

SIZE = 32
WIDTHS = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2, "intermediate_size": 32}
VISION = {"image_size": SIZE, "patch_size": 8, **WIDTHS}
RESIZE = {"size": {"height": SIZE, "width": SIZE}}
CROP = {"size": {"shortest_edge": SIZE}, "crop_size": {"height": SIZE, "width": SIZE}}
STAGES = {"hidden_sizes": [4, 8, 12, 16], "depths": [1] * 4}
TWO_TOWERS = {"vision_config": VISION, "text_config": WIDTHS | {"vocab_size": 64}}
SWIN = {"image_size": SIZE, "patch_size": 2, "embed_dim": 4, "depths": [1] * 3, "num_heads": [1] * 3, "window_size": 2}
MOBILEVIT = {"hidden_sizes": [8] * 3, "neck_hidden_sizes": [8] * 7, "num_attention_heads": 2, "initializer_range": 0.3}
NAFLEX = {"vision_config": WIDTHS | {"patch_size": 8, "num_patches": 16}}

# model_type: (config options, processor class, processor options, number of tokens before the patches)
IMAGE_FAMILIES = {
    "vit": (VISION, "ViT", RESIZE | {"do_normalize": False}, 1),
    "deit": (VISION, "DeiT", RESIZE | {"crop_size": RESIZE["size"]}, 2),
    "beit": (VISION | {"use_relative_position_bias": True}, "Beit", RESIZE | {"do_rescale": False}, 1),
    "dinov2": (VISION, "Bit", CROP, 1),
    "dinov2_with_registers": (VISION | {"num_register_tokens": 9}, "Bit", CROP, 10),  # 9 + 16 is a square too
    "dinov3_vit": (VISION | {"num_register_tokens": 4}, "ViT", RESIZE | {"image_std": [0.2, 0.3, 0.4]}, 5),
    "siglip": (TWO_TOWERS, "Siglip", RESIZE, 0),
    "siglip2": (TWO_TOWERS | NAFLEX, "Siglip2", {"patch_size": 8, "max_num_patches": 16}, 0),
    "clip": (TWO_TOWERS, "CLIP", CROP, 1),
    "aimv2_vision_model": (VISION, "CLIP", CROP, 0),
    "swin": (SWIN, "ViT", RESIZE, 0),
    "vit_mae": (VISION, "ViT", RESIZE, 1),
    "convnext": (STAGES, "ConvNext", {"size": {"shortest_edge": SIZE}, "crop_pct": 1.0}, 0),
    "resnet": (STAGES | {"embedding_size": 4}, "ConvNext", {"size": {"shortest_edge": SIZE}, "crop_pct": 1.0}, 0),
    "mobilevit": (MOBILEVIT | {"image_size": SIZE}, "MobileViT", CROP, 0),  # BGR, not normalised
}

VOCABULARY = ["<s>", "<pad>", "</s>", "<unk>", *string.ascii_letters, "."]
TEXT = {"vocab_size": len(VOCABULARY), "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
BERT = TEXT | WIDTHS | {"max_position_embeddings": 66}
T5 = TEXT | {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 4, "num_heads": 2}

# model_type: (config options, tokenizer template, the token that represents a text)
TEXT_FAMILIES = {
    "bert": (BERT, "<s> $A </s>", "first"),
    "roberta": (BERT, "<s> $A </s>", "first"),
    "distilbert": (TEXT | {"dim": 16, "n_layers": 4, "n_heads": 2, "hidden_dim": 32}, "<s> $A </s>", "first"),
    "modernbert": (BERT | {"cls_token_id": 0, "sep_token_id": 2}, "<s> $A </s>", "first"),
    "gpt2": (TEXT | {"n_embd": 16, "n_layer": 4, "n_head": 2, "n_positions": 64}, "$A", "last"),
    "llama": (BERT, "<s> $A", "last"),
    "qwen3": (BERT | {"num_key_value_heads": 2, "head_dim": 8}, "$A", "last"),
    "xlnet": (TEXT | {"d_model": 16, "n_layer": 4, "n_head": 2, "d_inner": 32}, "$A </s> <s>", "mean"),
    "t5": (T5, "$A </s>", "mean"),
}


def build_model(model_type, options):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return tf.AutoModel.from_config(tf.AutoConfig.for_model(model_type, **options)).eval()


def save_image_encoder(directory, model_type):
    """Return the model and its processor. CLIP and SigLIP nest the processor's options, as their checkpoints do."""
    options, processor_name, processor_options, _ = IMAGE_FAMILIES[model_type]
    model = build_model(model_type, options)
    model.save_pretrained(directory)
    processor = getattr(tf, f"{processor_name}ImageProcessor")(**processor_options)
    config = json.loads(processor.to_json_string())
    if model_type == "dinov3_vit":  # its own class needs torchvision
        config["image_processor_type"] = "DINOv3ViTImageProcessorFast"
    if "text_config" in options:
        (directory / "processor_config.json").write_text(json.dumps({"image_processor": config}))
    else:
        (directory / "preprocessor_config.json").write_text(json.dumps(config))
    return model, processor


def save_text_encoder(directory, model_type):
    """Return the model and a character-level tokenizer without a length limit."""
    options, template, summary_token = TEXT_FAMILIES[model_type]
    model = build_model(model_type, options)
    model.save_pretrained(directory)
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(VOCABULARY)}, [], unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 0), ("</s>", 2)])
    padding = {} if summary_token == "last" else {"pad_token": "<pad>"}
    tf.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", **padding).save_pretrained(directory)
    return model, tf.AutoTokenizer.from_pretrained(directory)
