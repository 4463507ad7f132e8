import keras
import numpy as np
import pytest

from keras_cg_trainers.networks import build_network, find_architecture


@pytest.mark.parametrize(
    ("name", "shape", "weights"),
    [
        ("6c-2s-12c-2s", (28, 28, 1), 156 + 1812 + 1930),
        ("LeNet-5", (32, 32, 1), 61706),
        ("CNN_4layers", (32, 32, 3), 2432 + 18496 + 36928 + 10250),
        ("CNN_7layers", (32, 32, 3), 2432 + 9248 + 18496 + 2 * 36928 + 73856 + 20490),
        ("VGG11", (32, 32, 3), 28144010),
        ("MLP-256-128", (28, 28, 1), 785 * 256 + 257 * 128 + 1290),
    ],
)
def test_sizes(name, shape, weights, monkeypatch):
    monkeypatch.setattr(keras.initializers, "VarianceScaling", lambda *arguments: "zeros")
    assert build_network(name, shape, 10).count_params() == weights


@pytest.mark.parametrize("depth", [11, 13, 16, 19])
def test_a_vgg_has_the_depth_of_its_name(depth):
    hidden = find_architecture(f"VGG{depth}").hidden.split("-")
    assert len(hidden) - hidden.count("P") + 1 == depth


def test_simplenn_initialisation_and_penalty():
    network = build_network("CNN_4layers", (8, 8, 1), 10, l2=0.5)
    kernel = network.get_weights()[4]
    assert kernel.var() == pytest.approx(2 / (3 * 3 * 64), rel=0.03)
    assert np.abs(kernel).max() > 3 * kernel.std()
    network.set_weights([np.ones_like(weights) for weights in network.get_weights()])
    assert float(sum(network.losses)) == 0.5 * network.count_params()


@pytest.mark.parametrize(("name", "shape"), [("VGG11", (28, 28, 1)), ("LeNet-5", (784,))])
def test_inputs_that_a_network_cannot_take(name, shape):
    with pytest.raises(ValueError, match=f"{name} needs images of at least"):
        build_network(name, shape, 10)
