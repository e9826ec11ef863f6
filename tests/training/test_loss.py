"""The loss and its gradients, against the authors' and against themselves."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from omnijax.convert.unloading import tensor_reader
from omnijax.training import data
from omnijax.training.base import open_base
from omnijax.training.forward import Mode
from omnijax.training.loss import Batch, totals
from omnijax.training.settings import TrainingSettings
from omnijax.training.step import learning_rate
from omnijax.training.weights import assemble, load_on_host, merged, weight_shapes
from tests.checkpoints import DATA, expected
from tests.helpers import assert_within, noise

ARRAYS, ABOUT = expected("talker")
LOSS_ATOL = 1e-4  # the bound that comes with the golden arrays
GRADIENT_RTOL = 1e-4  # of a tensor's largest entry; float32 rounding leaves about 1e-6
FULL = TrainingSettings(dtype="float32")


@pytest.fixture(scope="module")
def base(golden):
    return open_base(str(golden / "talker"))


@pytest.fixture(scope="module")
def weights(base):
    return load_on_host(base.table, base.talker, "float32")


@pytest.fixture(scope="module")
def batch():
    """The authors', which is padded on the left."""
    mask = ARRAYS["finetune.attention_mask"].astype(np.int32)
    return Batch(ARRAYS["finetune.input_ids"], ARRAYS["finetune.labels"], mask, np.maximum(mask.cumsum(1) - 1, 0))


def loss_function(base, settings, **mode):
    def loss(weights, batch):
        model, adapters = assemble(base.table, weights, settings)
        summed = totals(model, batch, adapters, Mode(**mode))
        return summed.loss(settings.channel_weights(model.num_codebooks)), summed

    return loss


@pytest.fixture(scope="module")
def with_gradients(base):
    return jax.jit(jax.value_and_grad(loss_function(base, FULL, remat=True), has_aux=True))


def test_loss_and_gradients_equal_the_authors(base, weights, batch, with_gradients):
    (loss, summed), gradients = with_gradients(weights, batch)
    assert_within(loss, ABOUT["finetune"]["loss"], LOSS_ATOL)
    assert_within(summed.channel_losses, ARRAYS["finetune.channel_losses"], LOSS_ATOL)
    assert summed.labels[1] == sum(ABOUT["finetune"]["supervised_frames"])
    assert optax.tree.norm(gradients) == pytest.approx(ABOUT["finetune"]["grad_global_norm"], rel=GRADIENT_RTOL)
    read = tensor_reader(base.table, jax.device_get(gradients))
    wanted = {name.removeprefix("finetune.grad."): want for name, want in ARRAYS.items() if "finetune.grad." in name}
    assert len(wanted) == 5
    for name, want in wanted.items():
        assert_within(read(name), want, GRADIENT_RTOL * np.abs(want).max())


def test_packed_examples_do_not_see_each_other(base, weights):
    examples = data.read_examples(DATA / "golden/talker/finetune.jsonl", base, None)
    loss = jax.jit(loss_function(base, FULL))
    [packed] = data.Batches(examples, 320, 1).once()
    alone = [loss(weights, next(data.Batches([example], 320, 1).once()))[1] for example in examples]
    together = loss(weights, packed)[1]
    # Unlike the authors, who lose the first frame or two, every frame is learnt, and every stop.
    frames = sum(ABOUT["finetune"]["target_frames"])
    assert together.labels.tolist() == [frames + len(examples)] + [frames] * 12
    assert_within(together.channel_losses, sum(each.entropy for each in alone) / together.labels, LOSS_ATOL)


def test_merged_adapters_give_the_loss_that_they_gave_apart(base, weights, batch, with_gradients):
    settings = dataclasses.replace(FULL, lora_rank=2, lora_alpha=3)
    shapes = weight_shapes(base.table, settings)[0]
    adapters = {path: noise(seed, *like.shape) for seed, (path, like) in enumerate(shapes.items())}
    apart = jax.jit(loss_function(base, settings))(weights | adapters, batch)[1].channel_losses
    assert np.abs(apart - ARRAYS["finetune.channel_losses"]).max() > 0.1
    together = with_gradients(merged(weights, adapters, settings.lora_scale), batch)[0][1].channel_losses
    assert_within(together, apart, LOSS_ATOL)


def test_bfloat16_gradients_point_the_same_way(base, weights, batch, with_gradients):
    loss = loss_function(base, dataclasses.replace(FULL, dtype="bfloat16"), remat=True)
    rough, exact = jax.jit(jax.grad(loss, has_aux=True))(weights, batch)[0], with_gradients(weights, batch)[1]
    for path, want in jax.device_get(exact).items():
        assert rough[path].dtype == jnp.float32
        # The authors' own logits move by 4% of their spread in bfloat16.
        assert 0 < np.linalg.norm(rough[path] - want) < 0.1 * np.linalg.norm(want), path


def test_every_tensor_comes_back_out_of_the_parameters(base, weights):
    read = tensor_reader(base.table, weights)
    for name in base.table.required:
        assert np.array_equal(read(name), base.talker.read(name).astype(np.float32)), name


def test_the_rate_rises_holds_and_falls():
    settings = TrainingSettings(steps=10, learning_rate=1.0, warmup_steps=2, decay_fraction=0.4)
    assert_within(learning_rate(settings, np.arange(10)), [0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25], 1e-7)
