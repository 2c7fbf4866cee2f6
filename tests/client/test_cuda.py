"""The SDK with the model on a card, against the same run on the CPU."""

import copy
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.optim.swa_utils import AveragedModel

from lastseen import (
    DynamicEmbedding,
    DynamicEmbeddingBag,
    InvalidInput,
    KeyedJaggedTensorWithTimestamp,
    Tracker,
    freeze,
    manage,
    reset_rows,
)
from tests import needs
from tests.client import rank_jobs
from tests.client.managed import Run, batch
from tests.client.test_manage import SETTINGS
from tests.core.indexes import on_a_card
from tests.processes import Service

pytestmark = on_a_card
CARD = "cuda"

OPTIMIZERS = {
    "adam": (optim.Adam, {}, False),
    "fused adam": (optim.AdamW, {"fused": True}, False),
    "sparse adam": (optim.SparseAdam, {}, True),
    "sparse adagrad": (optim.Adagrad, {"initial_accumulator_value": 0.1}, True),
    "sparse momentum": (optim.SGD, {"momentum": 0.5}, True),
}


def churn(step, *shape):
    return (torch.rand(shape, generator=torch.Generator().manual_seed(step), device="cpu") ** 3 * 900).long() + 3 * step


def assert_alike(first, second):
    """Id maps must be equal, and weights equal but for rounding."""
    torch.testing.assert_close(first.state_dict(), second.state_dict(), check_device=False, rtol=1e-4, atol=1e-4)


def waits(work):
    """The places where `work` waits for the card. torch counts all but those for an event."""
    found, synchronize = [], torch.cuda.Event.synchronize
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with (
            mock.patch.object(torch.cuda.Event, "synchronize", lambda event: (found.append(event), synchronize(event))),
            warnings.catch_warnings(record=True) as caught,
        ):
            warnings.simplefilter("always")
            work()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return found + [f"{each.filename}:{each.lineno}" for each in caught if "synchronizing" in str(each.message)]


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
@pytest.mark.parametrize("ids_on", [CARD, "cpu"])
def test_a_run_gives_the_cpus_rows_and_weights_and_resumes_on_either(settings, ids_on):
    with Run(**settings) as host, Run(device=CARD, ids_on=ids_on, **settings) as card:
        from_host, from_card = host.train(38).save(), card.train(38).save()
        expected = card.train(80).bits()
        assert_alike(card.model, host.train(80).model)
        for place in None, CARD, "cpu":
            assert card.load(from_card, place).train(80).bits() == expected
        assert_alike(card.load(from_host).train(80).model, host.load(from_card).train(80).model)


@pytest.mark.parametrize("kind, options, sparse", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_a_reused_row_starts_afresh_under_any_optimizer(kind, options, sparse):
    def train(device):
        torch.manual_seed(0)
        table = DynamicEmbedding(100, 4, sparse=sparse).to(device)
        with manage(table, optimizer := kind(table.parameters(), lr=0.01, **options)):
            for step in range(40):
                optimizer.zero_grad()
                for part in churn(step, 2, 20).to(device):  # the gradients accumulate
                    (table(part) - 1).square().sum().backward()
                optimizer.step()
        return table

    assert_alike(train(CARD), train("cpu"))


@pytest.mark.parametrize("fused", [False, True])
def test_steps_that_a_scaler_skips_hold_no_rows(fused):
    model = nn.Sequential(table := DynamicEmbedding(24, 4), nn.Linear(4, 1)).to(CARD)
    scaler = torch.amp.GradScaler(CARD, init_scale=8)
    with manage(model, optimizer := optim.Adam(model.parameters(), fused=fused)) as tracker:
        for step in range(14):
            optimizer.zero_grad()
            with torch.autocast(CARD):
                loss = model(8 * step + torch.arange(8, device=CARD)).sum() * (float("inf") if 3 <= step < 9 else 1)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        assert table.overflows == 0 and table.weight.isfinite().all() and tracker.describe()["sightings"] == 14 * 8


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_new_rows_are_spread_like_the_tables_in_any_dtype(dtype):
    table = DynamicEmbedding(2000, 16, device=CARD, dtype=dtype)
    nn.init.normal_(table.weight, std=0.01)
    with manage(table, optimizer := optim.SGD(table.parameters(), lr=0)):
        for step in range(40):
            table(500 * step + torch.arange(500, device=CARD)).sum().backward()
            optimizer.step()
    assert table.weight.float().std().item() == pytest.approx(0.01, rel=0.25)


def test_under_deterministic_algorithms_a_default_device_and_a_side_stream():
    with Run() as host:
        batches = [batch(step) for step in range(1, 61)]
        host.train(60)
    torch.manual_seed(0)
    model = type(host.model)().to(CARD)
    torch.cuda.synchronize()
    torch.use_deterministic_algorithms(True)
    torch.set_default_device(CARD)
    try:
        with torch.cuda.stream(torch.cuda.Stream()), manage(model, optimizer := optim.Adagrad(model.parameters(), 0.1)):
            for users, items in batches:
                optimizer.zero_grad()
                torch.cuda._sleep(1 << 20)
                model(users.to(CARD, non_blocking=True), items.to(CARD, non_blocking=True)).backward()
                optimizer.step()
            optimizer.load_state_dict(optimizer.state_dict())
    finally:
        torch.set_default_device(None)
        torch.use_deterministic_algorithms(False)
    torch.cuda.synchronize()
    assert_alike(model, host.model)


STEP_KINDS = pytest.mark.parametrize(
    "options, settings",
    [
        ({}, {"unit": "step"}),
        ({"padding_idx": 40, "default_value": 0.5}, {"unit": "step"}),
        ({}, {"unit": "step", "admit_after": 2}),
        ({}, {"unit": "s", "ttl": 20}),
    ],
    ids=["plain", "padding", "admission", "event time"],
)


class Towers(nn.Module):
    """Each way in which a batch is commonly cut up for its tables."""

    def __init__(self, **options):
        super().__init__()
        self.user, self.bag = DynamicEmbedding(150, 4, **options), DynamicEmbeddingBag(200, 4, mode="sum", **options)
        self.columns = nn.ModuleList(DynamicEmbedding(100, 4, **options) for _ in range(3))
        self.history = DynamicEmbeddingBag(200, 4, mode="sum", **options)

    def forward(self, users, features):
        vectors = [table(features["matrix"][:, at]) for at, table in enumerate(self.columns)]
        history = features["keyed"]["history"]
        vectors += (
            self.user(users),
            self.bag(features["matrix"]),
            self.history(history.values(), history.offsets()[:-1]),
        )
        return sum(vector.sum() for vector in vectors)


def towers_batch(step, device):
    keyed = KeyedJaggedTensorWithTimestamp(
        ["other", "history"], churn(step + 1, 64), 1000 + step + torch.arange(64) % 2, lengths=torch.full((32,), 2)
    )
    return churn(step, 16).int().to(device), {"matrix": churn(step, 16, 3).to(device), "keyed": keyed.to(device)}


@pytest.mark.parametrize("ids_on, most", [(CARD, 1), ("cpu", 0)])
@STEP_KINDS
def test_a_step_waits_for_the_card_at_most_once(ids_on, most, options, settings):
    def train(device, ids_on):
        torch.manual_seed(0)
        model = Towers(**options).to(device)
        optimizer, counts = optim.Adam(model.parameters()), []

        def step(*given):
            optimizer.zero_grad()
            model(*given).backward()
            optimizer.step()

        with manage(model, optimizer, Tracker("m", "memory://", **settings)):
            for number in range(60):
                given = towers_batch(number, ids_on)
                counts.append(waits(lambda given=given: step(*given)))
        return model, max(counts[1:], key=len)

    model, worst = train(CARD, ids_on)
    assert_alike(model, train("cpu", "cpu")[0])
    assert len(worst) <= most, worst


def test_ids_that_change_in_the_forward_pass_are_read_again():
    class Shifting(nn.Module):
        def __init__(self):
            super().__init__()
            self.item = DynamicEmbedding(20, 2)

        def forward(self, ids):
            return self.item(ids).sum() + self.item(ids.add_(10)[1:]).sum() + self.item(ids + 10).sum()

    model, buffer = Shifting().to(CARD), torch.empty(2, dtype=torch.int64, device=CARD)
    with manage(model, optim.SGD(model.parameters())):
        for given in [1, 2], [3, 4]:
            buffer.data.copy_(torch.tensor(given))  # torch counts no change through `data`
            model(buffer)
    assert sorted(model.item.ids().tolist()) == [1, 2, 3, 4, 12, 14, 21, 22, 23, 24]


def test_a_frozen_model_answers_on_the_card_without_waiting_and_in_a_graph():
    with Run(device=CARD) as run:
        model = run.train(30).model.eval()
    served, given = freeze(model), [ids.to(CARD) for ids in batch(30)]
    assert not waits(lambda: served(*given))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = served(*given)
    compiled, moved = torch.compile(served, fullgraph=True), freeze(copy.deepcopy(model).cpu()).to(CARD)
    for step in 29, 500:
        for buffer, ids in zip(given, batch(step), strict=True):
            buffer.copy_(ids)
        graph.replay()
        for answer in replayed, compiled(*given), moved(*given):
            torch.testing.assert_close(answer, model(*given).detach())


@pytest.mark.parametrize("ids_on", [CARD, "cpu"])
def test_a_graph_cannot_capture_a_lookup_whose_rows_may_change(ids_on):
    table, ids = DynamicEmbedding(8, 2, device=CARD), torch.arange(4, device=ids_on)
    table(ids)
    with pytest.raises(InvalidInput, match="freeze"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        table(ids)
    assert table(ids).shape == (4, 2)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_compiled_model_trains_as_an_eager_one(mode):
    with Run(device=CARD) as eager, Run(device=CARD) as compiled:
        compiled.model.compile(mode=mode)
        assert_alike(compiled.train(40).model, eager.train(40).model)


def test_an_average_follows_the_model_on_either_device():
    with Run(device=CARD) as run:
        averages = AveragedModel(run.model), AveragedModel(run.model, device="cpu")
        for step in range(1, 40):
            for average in averages:
                average.update_parameters(run.train(step).model)
        assert_alike(*averages)
        assert torch.equal(averages[1].module.item.ids(), run.model.item.ids())


def test_a_plain_embedding_is_reset_by_a_ttl_and_by_hand():
    table, tracker = nn.Embedding(10, 4, device=CARD), Tracker("m", "memory://", unit="step", ttl=3)
    with manage({"item": table}, optimizer := optim.Adam(table.parameters()), tracker):
        for step in range(10):
            optimizer.zero_grad()
            table(torch.tensor([1, 2, 2 if step else 3], device=CARD)).sum().backward()
            optimizer.step()
    reset_rows(table, torch.tensor([2], device=CARD), optimizer)
    assert optimizer.state[table.weight]["exp_avg"].any(1).nonzero().flatten().tolist() == [1]


def test_torchrecs_collection_maps_on_the_card_as_on_the_cpu():
    needs.module("torchrec")
    from lastseen.torchrec import TrackedCollisionCollection
    from tests.client import test_torchrec as rec

    def train(device):
        torch.manual_seed(0)
        model = rec.managed(False, TrackedCollisionCollection).to(device)
        with manage(model, optimizer := optim.Adagrad(model.parameters())):
            for step in range(20):
                optimizer.zero_grad()
                features = rec.batch(user=[step, step // 3], item=[step], history=[7])
                features.sync().to_dict()
                rec.learn(model(features.to(torch.device(device)))[0])
                optimizer.step()
        return model

    assert_alike(train(CARD), train("cpu"))


def on_ranks(rank, join, url):
    join()
    with Run("ranks", url, device=CARD) as run:
        run.model = nn.parallel.DistributedDataParallel(model := run.model)
        run.train(30)
        return {key: value.cpu() for key, value in model.state_dict().items()}


def test_two_ranks_on_the_card_keep_the_id_maps_of_one(service, tmp_path):
    first, second = rank_jobs.launch(2, on_ranks, tmp_path, service.url)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    with Run() as alone:
        assert torch.equal(first["item._extra_state"], alone.train(30).model.item.get_extra_state())


def test_under_nccl(tmp_path):
    dist.init_process_group("nccl", (tmp_path / "store").as_uri(), world_size=1, rank=0)
    try:
        with Run(device=CARD) as run:
            run.model = nn.parallel.DistributedDataParallel(model := run.model)
            run.train(30)
    finally:
        dist.destroy_process_group()
    with Run() as alone:
        assert_alike(model, alone.train(30).model)


def test_a_worker_on_the_card_chooses_as_the_cpu_does_also_after_a_crash(tmp_path):
    with Service(tmp_path, "--device", CARD) as server:
        for number, settings in enumerate([*SETTINGS.values(), {"order": "lru"}]):
            with Run(**settings) as host, Run(f"m{number}", server.url, **settings) as run:
                saved = run.train(30).save()
                if not number:
                    server.kill()
                    server.start()
                assert run.train(60).bits() == host.train(60).bits() == run.load(saved).train(60).bits(), settings
        assert "using the triton kernels on cuda:0" in server.log
