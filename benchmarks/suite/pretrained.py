"""The suite's pretrained networks, and data in the form that they expect.

keras-hub downloads the weights from Hugging Face on first use. It is imported inside the
functions, because the import takes seconds and loads TensorFlow where that is installed.
"""

import functools
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from benchmarks.suite import data

TEXT_ENCODER = "hf://sentence-transformers/all-MiniLM-L6-v2"
IMAGE_ENCODER = "hf://timm/resnet18.a1_in1k"
TOKEN_COUNT = 24
_IMAGENET_MEAN = np.float32([0.485, 0.456, 0.406])
_IMAGENET_DEVIATION = np.float32([0.229, 0.224, 0.225])


def build_text_classifier(lora_rank: int | None = None) -> keras.Model:
    """Return the encoder's first two layers, with mean pooling and a new linear head."""
    encoder = _clone_backbone(TEXT_ENCODER, num_layers=2)
    encoder.pooled_dense.trainable = False  # Its output is unused.
    if lora_rank:
        encoder.enable_lora(lora_rank)
    token_ids = keras.Input((TOKEN_COUNT,), dtype="int32")
    mask = ops.cast(token_ids > 0, "int32")
    inputs = {"token_ids": token_ids, "padding_mask": mask, "segment_ids": 0 * token_ids}
    weights = ops.cast(mask, "float32")[..., None]
    pooled = ops.sum(encoder(inputs)["sequence_output"] * weights, 1) / ops.sum(weights, 1)
    return keras.Model(token_ids, layers.Dense(len(data.DOCSTRING_PACKAGES))(pooled))


def build_image_classifier() -> keras.Model:
    """Return the first three stages of ResNet-18, which leave 2 × 2 pixels, with a new head."""
    backbone = _clone_backbone(IMAGE_ENCODER)
    stages = keras.Model(backbone.input, backbone.pyramid_outputs["P4"])
    image = keras.Input((32, 32, 3))
    features = layers.GlobalAveragePooling2D()(stages(image))
    return keras.Model(image, layers.Dense(10)(features))


def load_docstrings() -> data.Data:
    """Return the padded token ids of docstrings, labelled with their package."""
    import keras_hub

    texts, labels = data.read_docstrings()
    tokenizer = keras_hub.tokenizers.Tokenizer.from_preset(TEXT_ENCODER)
    token_ids = np.zeros((len(texts), TOKEN_COUNT), "int32")
    for row, tokens in zip(token_ids, tokenizer(texts), strict=True):
        tokens = [tokenizer.cls_token_id, *tokens[: TOKEN_COUNT - 2], tokenizer.sep_token_id]
        row[: len(tokens)] = tokens
    return data.split_examples(token_ids, labels, 384, 768)


def load_images(directory: str) -> data.Data:
    """Return images padded to 32 × 32, in three channels under ImageNet's normalisation."""

    def normalize(x: np.ndarray) -> np.ndarray:
        margin = (32 - x.shape[1]) // 2
        x = np.pad(x.reshape(*x.shape[:3], -1), [(0, 0), (margin,) * 2, (margin,) * 2, (0, 0)])
        return (x / 255 - _IMAGENET_MEAN) / _IMAGENET_DEVIATION

    return data.Data(*((normalize(x), y) for x, y in data.read_images(directory, 1536, 512)))


def _clone_backbone(preset: str, **overrides: Any) -> keras.Model:
    # Loading draws random numbers on first use only, so it must not advance the caller's seed.
    seed = int(np.random.randint(2**31))
    backbone = _load_backbone(preset, **overrides)
    keras.utils.set_random_seed(seed)
    clone = type(backbone).from_config(backbone.get_config())
    clone.set_weights(backbone.get_weights())
    return clone


@functools.cache
def _load_backbone(preset: str, **overrides: Any) -> keras.Model:
    import keras_hub

    return keras_hub.models.Backbone.from_preset(preset, **overrides)
