import copy
import io
import pickle
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.nn.utils import parameters_to_vector

from forge import InputError
from forge.ethyr.torch.client import (
    NonFiniteError,
    ParameterServer,
    ServerOptimizer,
    SyncedModel,
    launch,
    pull_all,
    shared_tensor,
    sync_all,
)
from forge.ethyr.torch.clients.rounds import Rounds
from forge.ethyr.torch.server.updaters import UPDATERS
from tests.clusters import address_for
from tests.devices import DEVICES, open_device
from tests.ethyr.torch.test_launch import ELSEWHERE, inline

X, Y = torch.randn(8, 5, generator=torch.Generator().manual_seed(0)).split([3, 2], 1)


def network(seed, *middle):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 4), *middle, nn.Tanh(), nn.Linear(4, 2))


def flat(net):
    return parameters_to_vector(net.parameters()).detach().cpu()


def fit(net, optimizer, rows=slice(None), after=lambda: None, steps=4):
    like = next(net.parameters())
    for _ in range(steps):
        optimizer.zero_grad()
        mse_loss(net(X[rows].to(like)), Y[rows].to(like)).backward()
        optimizer.step()
        after()
    return flat(net)


def with_each_client(worker, updater="sgd", middle=(), device="cpu"):
    rows = slice(worker.index, None, worker.count)
    model, loose, plain = (network(worker.index, *middle).to(device) for _ in range(3))
    model = SyncedModel(model, updater, lr=0.1)
    for weight in loose.parameters():
        shared_tensor(weight, updater, lr=0.1)
    return torch.stack(
        [
            fit(model, torch.optim.SGD(model.parameters(), 0.1), rows, model.sync),
            fit(loose, torch.optim.SGD(loose.parameters(), 0.1), rows, sync_all),
            fit(plain, ServerOptimizer(plain.parameters(), updater, lr=0.1), rows),
        ]
    )


def assert_equal_to_one_process(results):
    alone = network(0)
    expected = fit(alone, torch.optim.SGD(alone.parameters(), 0.1))
    assert torch.equal(*results)
    torch.testing.assert_close(results[0], expected.expand(3, -1), atol=1e-6, rtol=0)


def everything(worker):
    unseeded = torch.rand(2), np.random.rand()
    halves = with_each_client(worker)
    model = SyncedModel(network(worker.index, nn.BatchNorm1d(4), nn.Dropout()).bfloat16(), "adam")
    fit(model, torch.optim.SGD(model.parameters(), 0.1), slice(worker.index, 6), model.sync)
    worker.create("t", 2, updater="dcasgda")
    with pytest.raises(NonFiniteError):
        worker.push("t", [np.nan, 0])
    worker.push("t", unseeded[0] + unseeded[1])
    worker.barrier()
    return halves, model, worker.pull("t")


@pytest.mark.parametrize("backend", ["inline", *ELSEWHERE])
def test_half_batches_equal_a_whole_one_and_every_backend_gives_the_same_bits(backend, request):
    def run(*where, **address):
        torch.manual_seed(1)
        results = launch(everything, 2, *where, **address)
        return [(halves, model.state_dict(), table) for halves, model, table in results]

    results = run(backend, ray_address=address_for(backend, request))
    assert_equal_to_one_process([halves for halves, *_ in results])
    torch.testing.assert_close(results[0], results[1], atol=0, rtol=0)
    torch.testing.assert_close(results, run("inline"), atol=0, rtol=0)


@pytest.mark.parametrize("device", DEVICES[1:])
def test_clients_work_on_a_device(device):
    open_device(device)
    assert_equal_to_one_process(inline(lambda worker: with_each_client(worker, device=device)))


@pytest.mark.parametrize("updater", UPDATERS)
def test_every_client_learns_with_every_updater(updater):
    net = network(0)
    before = mse_loss(net(X), Y)
    for weights in inline(lambda worker: with_each_client(worker, updater))[0]:
        nn.utils.vector_to_parameters(weights, net.parameters())
        assert mse_loss(net(X), Y) < before - 0.01


def test_a_sync_is_one_message_and_leaves_out_what_is_unchanged(monkeypatch):
    requests, submit = [], Rounds.submit
    monkeypatch.setattr(Rounds, "submit", lambda *args: (requests.append(args[2]), submit(*args)))

    def work(worker):
        model = SyncedModel(network(0, nn.BatchNorm1d(4)), "adam", weight_decay=1)
        frozen = model[0].requires_grad_(False).weight.clone()
        model.sync()
        return torch.equal(model[0].weight, frozen)

    assert inline(work, 1) == [True]
    _, sync = requests
    sent = [name for name, offer in sync.pushes.items() if offer.numbers is not None]
    assert sent == [f"model0/{layer}.{part}" for layer in "13" for part in ("weight", "bias")]


@pytest.mark.parametrize("staleness", [0, None])
def test_buffers_stay_in_step_and_in_range(staleness):
    def work(worker):
        norm = nn.BatchNorm1d(1, momentum=0.9)
        norm.register_buffer("mask", torch.tensor([-torch.inf, worker.index]), persistent=False)
        norm.register_buffer("flag", torch.tensor(False))
        model = SyncedModel(norm, "momentum", reduce="sum")
        for _ in range(1 + 2 * worker.index):
            model(torch.full((2, 1), 10.0 * worker.index))
        model.flag |= bool(worker.index)
        model.sync()
        worker.barrier()
        model.pull()
        return {name: buffer.tolist() for name, buffer in model.named_buffers()}

    first, second = inline(work, staleness=staleness)
    assert first == second and first["mask"] == [-np.inf, 0] and first["flag"] is True
    assert first["running_var"][0] > 0
    if staleness == 0:
        assert first["num_batches_tracked"] == 2
        assert first["running_mean"] == pytest.approx([9.99 / 2])


def test_overrides_last_for_one_sync():
    def work(worker):
        model, array = SyncedModel(nn.Linear(1, 1), "momentum", mom=0.5), np.zeros(1)
        shared_tensor(array, "momentum", mom=0.5)
        start, moves = model.bias.item(), []
        for overrides in ({"mom": 0.75, "lr": 1, "rho": 1, "lam": 1}, {}):
            model.bias.data += 4
            array += 4
            model.sync(**overrides)
            sync_all(**overrides)
            moves += [model.bias.item() - start, array[0]]
        return moves

    assert inline(work)[0] == pytest.approx([1, 1, 3.5, 3.5])


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.size = nn.Linear(3, 3), nn.Linear(3, 3), 3
        self.second.weight = self.first.weight

    def forward(self, x, scale=1):
        return self.second(self.first(x))[:, :2] * scale

    def describe(self):
        return self.size, self.training


def test_a_synced_model_behaves_as_its_module():
    def work(worker):
        module = Tied()
        model, calls = SyncedModel(module), []
        model.register_forward_hook(lambda *args: calls.append(args[0]))
        assert torch.equal(model(X, scale=2), 2 * module(X)) and calls == [module] * 2
        model.size = 5
        assert model.eval() is model and model.describe() == (5, False) and not model.training
        assert list(model.state_dict()) == list(module.state_dict())
        assert list(model.modules()) == list(module.modules()) and "describe" in dir(model)
        with pytest.raises(AttributeError, match="Tied.*missing"):
            _ = model.missing
        outer, other = nn.Sequential(model), nn.Sequential(Tied())
        outer.load_state_dict(other.state_dict())
        assert torch.equal(outer(X), other(X)) and outer.train()[0].training
        assert model.to(torch.float64) is model and module.first.bias.dtype == torch.float64
        fit(model, torch.optim.Adam(model.parameters()), slice(worker.index, 5), model.sync)
        assert module.first.weight is module.second.weight
        return flat(model)

    assert torch.equal(*inline(work))


def test_copies_have_the_module_and_no_connection():
    def work(worker):
        model, file = SyncedModel(network(0)), io.BytesIO()
        torch.save(model, file)
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), loaded):
            assert torch.equal(twin(X), model(X)) and twin[0].weight is not model[0].weight
            with pytest.raises(InputError, match="no connection"):
                twin.sync()
        SyncedModel(loaded.module).sync()
        model.sync()
        with pytest.raises(InputError, match="no connection"):
            copy.deepcopy(ServerOptimizer(network(0).parameters())).step()

    server = ParameterServer()
    inline(work, 1, server=server)
    assert {name.partition("/")[0] for name in server} == {"model0", "model1", "optimizer0"}


@pytest.mark.parametrize(
    ("make", "table"),
    [(SyncedModel, "model0/bias"), (lambda n: ServerOptimizer(n.parameters()), "optimizer0/1")],
)
def test_a_client_that_lacks_a_parameter_is_refused_when_it_is_made(make, table):
    def work(worker):
        try:
            make(nn.Linear(2, 2, bias=worker.index == 0))
        except InputError as error:
            return str(error)

    accepted, refusal = inline(work)
    assert accepted is None and f"Worker 0 shares {table!r}, and worker 1 does not" in refusal


def test_a_refused_sync_changes_no_table_and_pull_recovers():
    def work(worker):
        model = SyncedModel(network(0))
        model[0].weight.data += 1
        model[2].bias.data[0] = torch.nan
        with pytest.raises(NonFiniteError, match=r"model0/2\.bias"):
            model.sync()
        model.pull()
        model.sync()
        weights = flat(model)
        model[2].bias.data = torch.zeros(1)
        with pytest.raises(InputError, match="shape"):
            model.sync()
        model.extra = nn.Linear(1, 1)
        with pytest.raises(InputError, match="gained or lost 'model0/extra"):
            model.sync()
        with pytest.raises(InputError, match="lazy"):
            SyncedModel(nn.LazyLinear(1))
        return weights

    assert torch.equal(inline(work, 1)[0], flat(network(0)))


def test_loose_values_are_updated_in_place():
    def work(worker):
        base = np.full(4, worker.index, np.float32)
        view, tensor = base[::-2], torch.from_numpy(np.ones(2))
        assert shared_tensor(view) is view and shared_tensor(tensor) is tensor
        count, small = shared_tensor(0, reduce="sum"), shared_tensor(np.uint8([9]))
        for _ in range(2):
            for value in (view, tensor, count):
                value += 1 + 2 * worker.index
            small -= 2
            sync_all()
        tensor += 50
        pull_all()
        for bad in (view, np.broadcast_to(0.0, 2), torch.zeros(1).expand(2), "text"):
            with pytest.raises(InputError):
                shared_tensor(bad)
        return base.tolist(), tensor.tolist(), count.item(), small.tolist()

    assert inline(work) == [([index, 4, index, 4], [5, 5], 8, [5]) for index in range(2)]


@pytest.mark.parametrize(
    "make", [SyncedModel, lambda n: ServerOptimizer(n.parameters()), shared_tensor]
)
def test_outside_a_launch_a_client_says_what_it_needs(make):
    with pytest.raises(InputError, match=r"function that launch\(\) runs"):
        make(network(0))


@pytest.mark.parametrize(
    ("updater", "kind", "settings"),
    [
        ("sgd", torch.optim.SGD, {"weight_decay": 0.1}),
        ("momentum", torch.optim.SGD, {"momentum": 0.8, "weight_decay": 0.1}),
        ("adam", torch.optim.Adam, {"betas": (0.8, 0.9), "eps": 1e-4, "weight_decay": 0.1}),
        ("adagrad", torch.optim.Adagrad, {}),
    ],
)
def test_groups_and_schedulers_work_as_with_torch(updater, kind, settings):
    def train(make):
        net = network(0).double()
        net[0].bias.requires_grad_(False)
        optimizer = make(net[0].parameters(), lr=0.1, **settings)
        optimizer.add_param_group({"params": net[2].parameters(), "lr": 0.01})
        cycle = updater in ("momentum", "adam")
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, [0.2, 0.05], 9, cycle_momentum=cycle
        )
        optimizer.load_state_dict(optimizer.state_dict())
        return fit(net, optimizer, after=schedule.step, steps=8)

    (served,) = inline(lambda _: train(lambda p, **s: ServerOptimizer(p, updater, **s)), 1)
    if updater == "adagrad":  # Torch adds its epsilon outside the root.
        settings = {"initial_accumulator_value": 1e-6, "eps": 0}
    torch.testing.assert_close(served, train(kind), atol=1e-12, rtol=0)


@pytest.mark.parametrize(
    ("group", "words"),
    [
        ({"momentum": 0.9}, "Unknown setting"),
        ({"lr": -1}, "at least 0"),
        ({"updater": "adam"}, "one"),
    ],
)
def test_a_bad_group_is_refused_and_not_kept(group, words):
    def work(worker):
        net = network(0)
        optimizer = ServerOptimizer(net[0].parameters())
        with pytest.raises(InputError, match=words):
            optimizer.add_param_group({"params": net[2].parameters(), **group})
        return len(optimizer.param_groups)

    assert inline(work, 1) == [1]


def test_a_missing_gradient_is_zero_beside_others_and_a_sparse_one_counts():
    def work(worker):
        table, rare = (
            nn.Embedding.from_pretrained(torch.zeros(2, 1), False, sparse=True),
            torch.zeros(1),
        )
        optimizer = ServerOptimizer([table.weight, rare.requires_grad_()], lr=1)

        def closure():
            loss = table(torch.tensor(worker.index)) + (4 * rare if worker.index else 7)
            loss.backward()
            return loss.item()

        return optimizer.step(closure), table.weight.tolist(), rare.item()

    assert inline(work) == [(loss, [[-0.5], [-0.5]], -2) for loss in (7, 0)]


def test_training_resumes_exactly_in_another_launch(tmp_path):
    def work(worker, steps, load):
        net = network(worker.index + 5 * load)
        if load:
            worker.load(tmp_path / "tables.pth")
        optimizer = ServerOptimizer(net.parameters(), "adam", lr=0.1)
        weights = fit(net, optimizer, slice(worker.index, None, 2), steps=steps)
        worker.save(tmp_path / "tables.pth")
        return weights

    unbroken = inline(lambda worker: work(worker, 5, False))
    inline(lambda worker: work(worker, 2, False))
    assert torch.equal(inline(lambda worker: work(worker, 3, True))[1], unbroken[1])


def scalar(value=0.0):
    net = nn.Linear(1, 1, bias=False)
    nn.init.constant_(net.weight, value)
    return net


def load(net, value):
    net.load_state_dict(scalar(value).state_dict())


def step(net, optimizer, gradient=1.0):
    net.weight.grad = torch.full_like(net.weight, gradient)
    optimizer.step()


WRITES = {
    "load": load,
    "in place": lambda net, value: nn.init.constant_(net.weight, value),
    "into data": lambda net, value: net.weight.data.fill_(value),
    "new data": lambda net, value: setattr(net.weight, "data", torch.tensor([[value]])),
}
WRITERS = [(1, {0}), (3, {0, 1, 2}), (2, {0}), (3, {2})]


@pytest.mark.parametrize("staleness", [0, 1, None])
@pytest.mark.parametrize(("workers", "writers"), WRITERS)
@pytest.mark.parametrize("write", WRITES)
def test_written_weights_hold_and_no_step_is_lost(write, workers, writers, staleness):
    def work(worker):
        net = scalar()
        optimizer = ServerOptimizer(net.parameters(), lr=0, reduce="sum")
        if worker.index in writers:
            WRITES[write](net, 5.0)
            optimizer.param_groups[0]["lr"] = 0.25
        for _ in range(3):
            step(net, optimizer)
        worker.barrier()
        optimizer.pull()
        return net.weight.item()

    assert inline(work, workers, staleness=staleness) == [5 - 0.75 * len(writers)] * workers


@pytest.mark.parametrize("updater", UPDATERS)
def test_a_load_equals_a_start_from_those_weights_with_every_updater(updater):
    def work(worker):
        late, early = network(1), network(0)
        optimizers = [ServerOptimizer(net.parameters(), updater, lr=0.1) for net in (late, early)]
        late.load_state_dict(early.state_dict())
        rows = slice(worker.index, None, 2)
        return [fit(*pair, rows) for pair in zip((late, early), optimizers, strict=True)]

    assert torch.equal(*inline(work)[1])


@pytest.mark.parametrize("workers", [1, 2])
def test_clamping_after_each_step_and_editing_a_frozen_weight_work_as_with_torch(workers):
    def train(make, rows=slice(None)):
        net = network(0).double()
        optimizer = make(net.parameters())
        net[0].bias.requires_grad_(False)

        def constrain():
            net[0].bias.mul_(0.9)
            net[2].weight.data.clamp_(-0.2, 0.2)

        return fit(net, optimizer, rows, constrain, steps=6)

    def work(worker):
        return train(partial(ServerOptimizer, updater="adam"), slice(worker.index, None, workers))

    for served in inline(work, workers):
        torch.testing.assert_close(served, train(torch.optim.Adam), atol=1e-12, rtol=0)


def test_what_is_not_edited_keeps_its_precision_and_other_workers_edits():
    def work(worker):
        weights = torch.ones(3, dtype=torch.bfloat16), torch.ones(3, dtype=torch.complex64)
        optimizer = ServerOptimizer([weight.requires_grad_() for weight in weights], lr=2**-12)
        for _ in range(64):
            weights[0].grad = torch.tensor([0, 0, 1.0]).bfloat16()
            weights[0].data[worker.index] += 1
            weights[1].data[worker.index] = 2j + worker.index
            optimizer.step()
        return [weight.tolist() for weight in weights]

    assert inline(work) == [[[65, 65, 1 - 2**-6], [2j, 1 + 2j, 1]]] * 2


def test_different_edits_in_one_round_are_refused_and_change_no_table(caplog):
    def work(worker):
        net = network(0)
        optimizer = ServerOptimizer(net.parameters())
        net[2].bias.data += worker.index + 1
        with pytest.raises(InputError, match=r"'optimizer0/3'.*different values"):
            fit(net, optimizer, steps=1)
        net[2].bias.data[0] = torch.nan
        with pytest.raises(NonFiniteError, match="weights are not finite"):
            optimizer.step()
        optimizer.pull()
        assert torch.equal(flat(net), flat(network(0)))
        return fit(net, optimizer)

    alone = network(0)
    torch.testing.assert_close(
        inline(work)[1], fit(alone, torch.optim.SGD(alone.parameters(), 0.01))
    )
    assert "pull() dropped what was loaded or edited in 'optimizer0/3'" in caplog.text


def test_with_staleness_the_later_of_two_edits_holds():
    def work(worker):
        net = scalar()
        optimizer = ServerOptimizer(net.parameters(), lr=1)
        load(net, 10.0 + 10 * worker.index)
        for turn in range(2):
            if turn == worker.index:
                step(net, optimizer)
            worker.barrier()
        return worker.pull("optimizer0/0").item()

    assert inline(work, staleness=None) == [19, 19]


def test_a_save_holds_edits_that_no_step_has_sent(tmp_path):
    def work(worker):
        net = scalar()
        optimizer = ServerOptimizer(net.parameters())
        load(net, 5.0)
        worker.save(tmp_path / "tables.pth")
        return worker.pull("optimizer0/0").item(), len(optimizer.param_groups)

    assert inline(work, 1) == [(0, 1)]
    server = ParameterServer()
    server.load(tmp_path / "tables.pth")
    assert server.pull("optimizer0/0").item() == 5


@pytest.mark.parametrize("loaders", [{0, 1}, {1}])
@pytest.mark.parametrize("updater", ["momentum", "adam", "adagrad"])
def test_state_dicts_resume_training_exactly(updater, loaders):
    def work(worker, steps, saved=None):
        net, file = network(0), io.BytesIO()
        optimizer = ServerOptimizer(net.parameters(), updater, lr=0.1)
        if saved:
            fit(net, optimizer, steps=1)  # State that the load must replace.
            weights, state = torch.load(io.BytesIO(saved))
            net.load_state_dict(weights)
            if worker.index in loaders:
                optimizer.load_state_dict(state)
                torch.testing.assert_close(optimizer.state_dict()["state"], state["state"])
        end = fit(net, optimizer, slice(worker.index, None, 2), steps=steps)
        torch.save((net.state_dict(), optimizer.state_dict()), file)
        return end, file.getvalue()

    unbroken, _ = inline(partial(work, steps=5))[0]
    for steps in (0, 2):
        _, saved = inline(partial(work, steps=steps))[0]
        assert torch.equal(inline(partial(work, steps=5 - steps, saved=saved))[0][0], unbroken)


@pytest.mark.parametrize(
    ("updater", "kind"),
    [("adam", torch.optim.Adam), ("momentum", partial(torch.optim.SGD, momentum=0.8))],
)
def test_the_state_of_torchs_optimiser_can_be_loaded(updater, kind):
    net = network(0).double()
    fit(net, theirs := kind(net.parameters(), lr=0.1))

    def work(worker):
        optimizer = ServerOptimizer(net.parameters(), updater)
        optimizer.load_state_dict(theirs.state_dict())
        return fit(net, optimizer)

    torch.testing.assert_close(inline(work, 1)[0], fit(net, theirs), atol=1e-12, rtol=0)


@pytest.mark.parametrize(
    ("updater", "kind", "width", "words"),
    [
        ("adam", torch.optim.SGD, 1, "no betas"),
        ("adam", torch.optim.AdamW, 1, "decoupled_weight_decay"),
        ("adam", torch.optim.Adamax, 1, "but adam keeps step, exp_avg, exp_avg_sq"),
        ("adam", torch.optim.Adam, 2, r"shape \(1, 2\), not \(1, 1\)"),
        ("sgd", partial(torch.optim.SGD, momentum=0.9), 1, "momentum=0.9"),
        ("sgd", partial(ServerOptimizer, updater="adam"), 1, "of the updater adam"),
    ],
)
def test_a_state_that_would_be_lost_is_refused(updater, kind, width, words):
    def work(worker):
        other = nn.Linear(width, 1, bias=False)
        step(other, theirs := kind(other.parameters(), lr=0.5))
        optimizer = ServerOptimizer(scalar().parameters(), updater, lr=0.25)
        with pytest.raises(InputError, match=words):
            optimizer.load_state_dict(theirs.state_dict())
        return optimizer.param_groups[0]["lr"]

    assert inline(work, 1) == [0.25]


def test_settings_alone_leave_the_state():
    def work(worker):
        net = scalar()
        step(net, optimizer := ServerOptimizer(net.parameters(), "momentum", lr=1, mom=0.5))
        optimizer.load_state_dict(torch.optim.SGD(net.parameters(), 1, 0.5).state_dict())
        step(net, optimizer)
        return net.weight.item()

    assert inline(work, 1) == [-2.5]


def velocity(optimizer):
    return optimizer.state_dict()["state"][0]["momentum_buffer"].item()


def test_a_copied_or_returned_optimiser_keeps_its_state():
    def work(worker):
        net = scalar()
        step(net, optimizer := ServerOptimizer(net.parameters(), "momentum", lr=1, mom=0.5))
        twin = copy.deepcopy(optimizer)
        step(net, optimizer)
        return twin, optimizer

    for optimizers in inline(work):
        assert list(map(velocity, optimizers)) == [1, 1.5]
        assert list(map(velocity, pickle.loads(pickle.dumps(optimizers)))) == [1, 1.5]


def test_the_state_can_be_saved_after_another_worker_has_failed(tmp_path):
    def work(worker):
        net = scalar()
        step(net, optimizer := ServerOptimizer(net.parameters(), "momentum", lr=1, mom=0.5))
        if worker.index:
            raise KeyError("broken")
        try:
            step(net, optimizer)
        finally:
            (tmp_path / "velocity").write_text(str(velocity(optimizer)))

    with pytest.raises(KeyError, match="broken"):
        inline(work)
    assert (tmp_path / "velocity").read_text() == "1.0"


@pytest.mark.parametrize("staleness", [0, None])
@pytest.mark.parametrize(("workers", "writers"), WRITERS)
@pytest.mark.parametrize("options", [{}, {"reduce": "sum"}, {"updater": "adam"}])
def test_what_is_loaded_into_a_synced_model_holds(options, workers, writers, staleness):
    saved = network(1, nn.BatchNorm1d(4))
    saved(X)

    def work(worker):
        module = network(0, nn.BatchNorm1d(4))
        model = SyncedModel(module, **options)
        if worker.index in writers:
            for part, source in (
                zip(module, saved, strict=True) if workers > 2 else [(model, saved)]
            ):
                part.load_state_dict(source.state_dict())
        model.sync()
        worker.barrier()
        model.pull()
        return model.state_dict()

    for state in inline(work, workers, staleness=staleness):
        torch.testing.assert_close(state, saved.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(("staleness", "trained", "merged"), [(0, 6.5, {8}), (None, 8, {9, 10})])
def test_loads_that_differ_give_their_mean_or_the_later_one(staleness, trained, merged):
    def work(worker):
        model = SyncedModel(scalar())

        def synced():
            model.sync()
            worker.barrier()
            model.pull()
            worker.barrier()
            return model.weight.item()

        load(model, 5.0)
        model.weight.data += 1 + worker.index
        first = synced()
        load(model, first + 1 + worker.index)  # As federated averaging is often written.
        second = synced()
        load(copy.deepcopy(model.module), 100.0)
        assert b"forge" not in pickle.dumps(model.module)
        load(model, 100.0)
        model.pull()
        return first, second, synced()

    (first, second, third), other = inline(work, staleness=staleness)
    assert first == trained and second == third and second in merged
    assert other == (first, second, third)


@pytest.mark.parametrize("options", [{"reduce": "sum"}, {"updater": "adam"}])
def test_loads_that_differ_are_refused_where_they_cannot_be_averaged(options):
    def work(worker):
        model = SyncedModel(scalar(), **options)
        load(model, 5.0 + worker.index)
        with pytest.raises(InputError, match="different values"):
            model.sync()
        model.pull()
        return model.weight.item()

    assert inline(work) == [0, 0]


def test_a_late_load_is_not_added_to_an_earlier_one():
    def work(worker):
        model = SyncedModel(scalar())
        for turn in range(2):
            if turn == worker.index:
                load(model, 5.0 + turn)
                model.sync()
            worker.barrier()
        model.pull()
        return model.weight.item()

    assert inline(work) == [6, 6]


def test_loading_back_what_was_pulled_undoes_no_other_workers_change():
    def work(worker):
        model = SyncedModel(scalar())
        if worker.index:
            model.weight.data += 3
            model.sync()
        worker.barrier()
        load(model, model.weight.item())
        model.sync()
        return model.weight.item()

    assert inline(work, staleness=None) == [3, 3]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_load_into_a_scripted_module_holds():
    def work(worker):
        model = SyncedModel(torch.jit.script(scalar()))
        if worker.index:
            load(model, 5.0)
        model.sync()
        return model.weight.item()

    assert inline(work) == [5, 5]
