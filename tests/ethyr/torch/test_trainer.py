import copy
import gc

import psutil
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from forge import InputError
from forge.ethyr.torch.client import NonFiniteError, WorkerLostError
from forge.ethyr.torch.trainer import Trainer
from tests.devices import DEVICES, open_device

X = torch.randn(24, 3, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] > 0).long()
UNEVEN = list(zip(X.split([8, 7, 1, 3, 5]), Y.split([8, 7, 1, 3, 5]), strict=True))


def network(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), *middle, nn.Tanh(), nn.Linear(4, 2))


def trainer_of(net, kind=Trainer, **options):
    return kind(net, torch.optim.SGD(net.parameters(), 0.5), **{"ngpus": 0, **options})


def assert_same(net, other, atol=1e-5):
    ours, theirs = ({k: v.cpu() for k, v in each.state_dict().items()} for each in (net, other))
    torch.testing.assert_close(ours, theirs, atol=atol, rtol=0)


@pytest.mark.parametrize("clip", [None, 0.1])
@pytest.mark.parametrize("device", DEVICES)
def test_an_epoch_equals_a_plain_loop(device, clip):
    net, plain, total = network(), network(), 0
    metrics = trainer_of(net, devices=[open_device(device)], clip=clip).epoch(UNEVEN)
    optimizer = torch.optim.SGD(plain.parameters(), 0.5)
    for x, y in UNEVEN:
        optimizer.zero_grad()
        (loss := cross_entropy(plain(x), y)).backward()
        nn.utils.clip_grad_norm_(plain.parameters(), clip or torch.inf)
        optimizer.step()
        total += loss.item() * len(x)
    assert_same(net, plain)
    assert metrics["loss"] == pytest.approx(total / len(X), abs=1e-5)


def test_testing_weighs_samples_alike_and_changes_nothing():
    net = network(nn.BatchNorm1d(4), nn.Dropout())
    before, modes = copy.deepcopy(net).eval(), set()
    net.register_forward_hook(lambda *_: modes.add((net.training, torch.is_grad_enabled())))
    batches = [(x.numpy(), y.numpy()) for x, y in [*UNEVEN, (X[:0], Y[:0])]]
    loss, right = cross_entropy(before(X), Y), before(X).argmax(1) == Y
    expected = {"loss": loss.item(), "accuracy": right.float().mean().item()}
    assert Trainer(net, None, 0).test(batches) == pytest.approx(expected)
    assert modes == {(False, False)}
    assert_same(net, before, atol=0)


def test_float_targets_are_regressed_without_broadcasting():
    trainer = trainer_of(nn.Linear(3, 1))
    losses = [trainer.step((X, X[:, 1]))["loss"] for _ in range(30)]
    assert losses[-1] < 1e-4 < losses[0]


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda t: t.step((X * torch.nan, Y)), NonFiniteError, "not finite"),
        (lambda t: t.step((X, Y[:5])), InputError, "does not fit"),
        (lambda t: t.step((X, X)), InputError, "does not fit"),
        (lambda t: t.step(X), InputError, "override compute_loss"),
        (lambda t: t.step((X[:0], Y[:0])), InputError, "empty"),
        (lambda t: t.epoch([]), InputError, "no samples"),
        (lambda t: Trainer(t.net, None, 0).epoch(UNEVEN), InputError, "can only test"),
        (lambda t: Trainer(t.net, 0.1), InputError, "optimizer must be"),
        (lambda t: trainer_of(t.net, ngpus=-1), InputError, "at least 0"),
        (lambda t: trainer_of(t.net, clip=0), InputError, "above 0"),
        (lambda t: trainer_of(t.net, method="encode"), InputError, "no method 'encode'"),
        (lambda t: trainer_of(t.net, devices=[]), InputError, "names 0 devices"),
        (lambda t: trainer_of(t.net, devices=["cpu"], ngpus=2), InputError, "ngpus asks for 2"),
        (lambda t: trainer_of(t.net, devices=["cuda:99"]), InputError, "absent"),
    ],
)
def test_a_refusal_changes_nothing(call, error, words):
    trainer = trainer_of(network())
    with pytest.raises(error, match=words):
        call(trainer)
    assert_same(trainer.net, network(), atol=0)


class Heads(nn.Module):
    """It has a head that the loss ignores, a layer that nothing calls, and no `forward`."""

    def __init__(self):
        super().__init__()
        self.body, self.ignored, self.idle = network(), nn.Linear(3, 1), nn.Linear(1, 1)
        self.scale = 1.0

    def score(self, x):
        logits = self.body(x) * self.scale
        ranks = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
        facts = {"ranks": torch.full((len(x),), ranks), "size": logits.square().mean()}
        return logits, self.ignored(x), facts


class WholeBatch(Trainer):
    """Its loss is no mean over samples, and takes a second pass."""

    def compute_loss(self, batch, out):
        logits, _, facts = out
        mirrored = self.forward((-batch[0], None))[0]
        loss = (
            cross_entropy(logits, batch[1], reduction="sum") + (logits + mirrored).logsumexp(0)[0]
        )
        loss = loss + facts["size"] + self.net.body[0].weight.square().sum()
        return loss / 10, {"ranks": facts["ranks"].float().mean()}


def children():
    return {
        child for child in psutil.Process().children() if "workers.child" in str(child.cmdline())
    }


@pytest.mark.parametrize(
    "devices", [["cpu", "cpu"], pytest.param(["cuda", "cuda"], marks=pytest.mark.gpu)]
)
def test_two_devices_equal_one_on_the_whole_batch(devices):
    others = children()
    one, two = trainer_of(network()), trainer_of(network(), devices=devices)
    with two:
        assert two.epoch(UNEVEN) == pytest.approx(one.epoch(UNEVEN), abs=1e-5)
        assert two.test(UNEVEN) == pytest.approx(one.test(UNEVEN), abs=1e-5)
        assert len(children() - others) == 2 and not torch.distributed.is_initialized()
    assert_same(two.net, one.net)
    assert children() == others


@pytest.mark.slow
def test_any_method_and_loss_are_exact_on_several_devices_and_follow_changes():
    def train(ngpus):
        net = Heads()
        optimizer = torch.optim.SGD(net.parameters(), 0.3, momentum=0.5, weight_decay=0.1)
        trainer = WholeBatch(net, optimizer, devices=["cpu"] * ngpus, method="score", clip=1)
        net.body[0].bias.requires_grad_(False)
        trainer.epoch(UNEVEN)
        net.scale, optimizer.param_groups[0]["lr"] = 2.0, 0.1
        net.body[2].weight.data *= 0.5
        assert trainer.step(UNEVEN[1])["ranks"] == ngpus
        net.requires_grad_(True)
        trainer.epoch(UNEVEN)
        return net, optimizer.state_dict()["state"]

    others = children()
    (one, state), (three, parallel_state) = train(1), train(3)
    assert_same(three, one)
    torch.testing.assert_close(parallel_state, state)
    gc.collect()
    assert children() == others


@pytest.mark.slow
def test_buffers_come_back_and_a_lost_device_is_an_error_and_then_replaced():
    others, net = children(), network(nn.BatchNorm1d(4, momentum=1))
    with trainer_of(net, devices=["cpu", "cpu"]) as trainer:
        expected = net[0](X[:12]).mean(0).detach()
        trainer.step((X, Y))
        torch.testing.assert_close(net[1].running_mean, expected)
        before = copy.deepcopy(net)
        (children() - others).pop().kill()
        with pytest.raises((WorkerLostError, RuntimeError)):
            trainer.step((X, Y))
        assert children() == others
        assert_same(net, before, atol=0)
        trainer.step((X, Y))
        assert net[1].num_batches_tracked == 2
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            trainer.step((X[:, :2], Y))
