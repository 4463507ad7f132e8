"""The workloads, and the rivals' settings on each.

    workload = WORKLOADS["unet"]
    network, data = workload.build(seed=0), workload.load({"fashion": directory})

The architectures' settings come from trials of 6 to 8 CPU seconds after compilation, with seed 0,
on TensorFlow and one thread of an AMD EPYC. Each rate was doubled or halved until both neighbours
ended higher. The batch sizes were tuned less:

- Adam's was doubled or halved in the same way, with the rate in proportion to its square root. SGD
  took that size, and SOAP and Muon twice it. The best of the four then had its own searched too.
- On the ResNet only Adam's was searched. On the autoencoder and MobileNet none was.

In a race of 20 s, each best rival was also run at half its rate. That was better for SOAP on the
text classifier and Muon on the autoencoder, so those two rates are halved here. RCG's rates come
from a few shorter trials. The order of the settings is that of the losses in a race of 45 s.

The tasks' rates come from `python -m benchmarks.suite --tune rate --cpu-time`, which prints lines
for these tables, on the same thread. Each is better than twice and half its value. A rival that is
not listed was not tuned, and no batch size or weight decay was searched.

- SOAP and Muon were tuned at the task's own budget, as was Adam on the recommender and the MLP.
- Elsewhere Adam takes the rate that was best over the task's `epochs`, which take 6 to 20 s.
- The MLP's rate for its `epochs` was tuned on JAX.
- The recommender has no kernel, so there Muon is Adam, and SOAP is Adam with β₁ = 0.95.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import keras

from benchmarks.suite import data, losses, networks, pretrained
from benchmarks.suite.losses import CROSS_ENTROPY

ADAM_BY_EPOCHS = "Adam by epochs"  # Adam for `Workload.epochs`, with a schedule over its steps.


class Setting(NamedTuple):
    rate: float
    batch_size: int


@dataclasses.dataclass(frozen=True)
class Workload:
    """A network, its data and its loss.

    Attributes:
        settings: Each rival's tuned setting, from the lowest final loss to the highest.
        directory_flag: The flag that names the directory of the images.
        is_held_out: Whether keras_cg's defaults must not be tuned on it.
        seconds: The default time budget.
        epochs: The length of the comparison with Adam at equal epochs, if there is one.
        batch_size: Set where the loss couples examples, so that every run must use this size.
        xla_rivals: The rivals that XLA makes faster on TensorFlow with a CPU.
        steps_per_execution: For the rivals.
    """

    title: str
    build_network: Callable[[], keras.Model]
    load_data: Callable[..., data.Data]
    loss: Any
    settings: Mapping[str, Setting]
    directory_flag: str | None = None
    is_held_out: bool = False
    seconds: float = 30.0
    epochs: int | None = None
    batch_size: int | None = None
    xla_rivals: tuple[str, ...] = ()
    steps_per_execution: int = 4

    def build(self, seed: int = 0) -> keras.Model:
        keras.utils.set_random_seed(seed)
        return self.build_network()

    def load(self, directories: Mapping[str, str]) -> data.Data:
        """`directories` maps "fashion", "cifar" and "mnist" to the directories of those images."""
        flag = self.directory_flag
        return self.load_data(directories[flag]) if flag else self.load_data()


def _load_cifar(directory: str) -> data.Data:
    return data.load_images(directory, 49_152, 4096)


# Nine architectures, trained from random weights.
ARCHITECTURES = {
    "transformer": Workload(
        "Transformer language model",
        networks.build_transformer,
        data.load_characters,
        CROSS_ENTROPY,
        {
            "Muon": Setting(0.02, 32),
            "SOAP": Setting(0.02, 32),
            "Adam": Setting(0.01, 16),
            "SGD": Setting(0.8, 16),
            "RCG": Setting(0.008, 32),
        },
        xla_rivals=("Adam", "SGD", "Muon"),
    ),
    "lstm": Workload(
        "LSTM language model",
        networks.build_lstm,
        data.load_characters,
        CROSS_ENTROPY,
        {
            "Muon": Setting(0.04, 64),
            "SOAP": Setting(0.08, 64),
            "SGD": Setting(4.0, 32),
            "Adam": Setting(0.04, 32),
            "RCG": Setting(0.02, 32),
        },
    ),
    "vit": Workload(
        "Vision transformer, CIFAR-10",
        networks.build_vision_transformer,
        _load_cifar,
        CROSS_ENTROPY,
        {
            "SOAP": Setting(0.016, 128),
            "Muon": Setting(0.004, 128),
            "SGD": Setting(0.2, 64),
            "Adam": Setting(0.001, 64),
        },
        directory_flag="cifar",
        is_held_out=True,
        xla_rivals=("Adam", "SGD"),
    ),
    "text": Workload(
        "Text classifier, 32,768 embeddings",
        networks.build_text_classifier,
        data.load_passages,
        CROSS_ENTROPY,
        {
            "SOAP": Setting(0.02, 256),
            "Muon": Setting(0.04, 256),
            "Adam": Setting(0.04, 128),
            "SGD": Setting(2.0, 128),
            "RCG": Setting(0.02, 256),
        },
    ),
    "cnn": Workload(
        "CNN_4layers with L2, Fashion-MNIST",
        networks.build_cnn,
        lambda directory: data.load_images(directory, 20_480, 4096),
        CROSS_ENTROPY,
        {
            "SOAP": Setting(0.006, 128),
            "Adam": Setting(0.012, 64),
            "Muon": Setting(0.005, 128),
            "SGD": Setting(0.1, 64),
        },
        directory_flag="fashion",
    ),
    "resnet": Workload(
        "ResNet with augmentation, CIFAR-10",
        networks.build_resnet,
        _load_cifar,
        CROSS_ENTROPY,
        {
            "Muon": Setting(0.02, 32),
            "SOAP": Setting(0.01, 32),
            "Adam": Setting(0.0035, 16),
            "SGD": Setting(0.1, 32),
        },
        directory_flag="cifar",
    ),
    "mobilenet": Workload(
        "MobileNet, CIFAR-10",
        networks.build_mobilenet,
        _load_cifar,
        CROSS_ENTROPY,
        {
            "SOAP": Setting(0.04, 64),
            "Muon": Setting(0.04, 64),
            "Adam": Setting(0.04, 64),
            "SGD": Setting(0.8, 64),
        },
        directory_flag="cifar",
        is_held_out=True,
    ),
    "autoencoder": Workload(
        "Deep autoencoder, Fashion-MNIST",
        networks.build_autoencoder,
        data.load_flat_images,
        "mse",
        {
            "Muon": Setting(0.008, 512),
            "SOAP": Setting(0.016, 512),
            "Adam": Setting(0.004, 128),
            "SGD": Setting(0.8, 128),
        },
        directory_flag="fashion",
    ),
    "tabular": Workload(
        "Tabular MLP, diamonds",
        networks.build_tabular_mlp,
        data.load_diamonds,
        "mse",
        {
            "SOAP": Setting(0.016, 512),
            "Adam": Setting(0.008, 256),
            "SGD": Setting(0.4, 256),
            "Muon": Setting(0.016, 512),
        },
        is_held_out=True,
    ),
}

# Nine tasks: pretrained weights, other losses and small data.
TASKS = {
    "finetune": Workload(
        "MiniLM, all weights, docstrings",
        pretrained.build_text_classifier,
        pretrained.load_docstrings,
        CROSS_ENTROPY,
        {"Adam": Setting(0.0016, 16), ADAM_BY_EPOCHS: Setting(0.0016, 16)},
        seconds=15,
        epochs=1,
        steps_per_execution=1,
    ),
    "lora": Workload(
        "MiniLM, LoRA of rank 4, docstrings",
        functools.partial(pretrained.build_text_classifier, lora_rank=4),
        pretrained.load_docstrings,
        CROSS_ENTROPY,
        {"Adam": Setting(0.016, 16), ADAM_BY_EPOCHS: Setting(0.016, 16)},
        seconds=15,
        epochs=2,
        steps_per_execution=1,
    ),
    "resnet18": Workload(
        "Pretrained ResNet-18, CIFAR-10",
        pretrained.build_image_classifier,
        pretrained.load_images,
        CROSS_ENTROPY,
        {"Adam": Setting(0.004, 32), ADAM_BY_EPOCHS: Setting(0.004, 32)},
        directory_flag="cifar",
        seconds=15,
        epochs=1,
        steps_per_execution=1,
    ),
    "resnet18-fashion": Workload(
        "Pretrained ResNet-18, Fashion-MNIST",
        pretrained.build_image_classifier,
        pretrained.load_images,
        CROSS_ENTROPY,
        {"Adam": Setting(0.004, 32), ADAM_BY_EPOCHS: Setting(0.004, 32)},
        directory_flag="fashion",
        is_held_out=True,
        seconds=15,
        epochs=1,
        steps_per_execution=1,
    ),
    "unet": Workload(
        "U-Net under Dice, Fashion-MNIST",
        networks.build_unet,
        data.load_occlusions,
        losses.compute_dice_loss,
        {
            "Muon": Setting(0.008, 16),
            "SOAP": Setting(0.008, 16),
            "Adam": Setting(0.004, 16),
            ADAM_BY_EPOCHS: Setting(0.004, 16),
        },
        directory_flag="fashion",
        seconds=10,
        epochs=2,
        batch_size=16,
    ),
    "contrastive": Workload(
        "Contrastive CNN, Fashion-MNIST",
        networks.build_image_embedder,
        lambda directory: data.load_images(directory, 59_392, 4096),
        losses.compute_contrastive_loss,
        {
            "SOAP": Setting(0.004, 64),
            "Adam": Setting(0.004, 64),
            "Muon": Setting(0.032, 64),
            ADAM_BY_EPOCHS: Setting(0.004, 64),
        },
        directory_flag="fashion",
        is_held_out=True,
        seconds=10,
        epochs=2,
        batch_size=64,
    ),
    "ctc": Workload(
        "GRU under CTC, MNIST strings",
        networks.build_digit_reader,
        data.load_digit_strings,
        keras.losses.CTC(),
        {
            "Muon": Setting(0.016, 32),
            "SOAP": Setting(0.016, 32),
            "Adam": Setting(0.016, 32),
            ADAM_BY_EPOCHS: Setting(0.016, 32),
        },
        directory_flag="mnist",
        is_held_out=True,
        seconds=10,
        epochs=1,
    ),
    "recommender": Workload(
        "Recommender, lecture ratings",
        networks.build_recommender,
        data.load_ratings,
        "mse",
        {
            "SOAP": Setting(0.004, 256),
            "Adam": Setting(0.002, 256),
            ADAM_BY_EPOCHS: Setting(0.004, 256),
        },
        seconds=5,
        epochs=12,
    ),
    "small": Workload(
        "MLP on 1,500 rows, computer prices",
        networks.build_small_mlp,
        data.load_computers,
        "mse",
        {
            "Muon": Setting(0.004, 32),
            "Adam": Setting(0.002, 32),
            "SOAP": Setting(0.016, 32),
            ADAM_BY_EPOCHS: Setting(0.016, 32),
        },
        seconds=5,
        epochs=30,
    ),
}
WORKLOADS = ARCHITECTURES | TASKS
