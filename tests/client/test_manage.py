"""`manage`, from the trainer's seat."""

import copy
import pickle
import random

import pytest
import torch
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

from lastseen import (
    DynamicEmbedding,
    DynamicEmbeddingBag,
    InvalidInput,
    KeyedJaggedTensorWithTimestamp,
    Tracker,
    manage,
)
from lastseen._tracking import turnover
from tests import needs
from tests.client import two_ranks
from tests.client.managed import ROWS, Run
from tests.client.proxy import Proxy
from tests.client.rounds import ids
from tests.client.training import known, rows

SETTINGS = {
    "auto": {},
    "lfu": {"order": "lfu"},
    "ttl": {"ttl": 20},
    "event time": {"unit": "s", "ttl": 45},
    "admission": {"admit_after": 2},
    "sketch": {"admit_after": 3, "admit_sketch": 5000},
}


def managed(capacity, kind=optim.Adagrad, **settings):
    table = DynamicEmbedding(capacity, 2, table="item", init_fn=nn.init.zeros_)
    optimizer = kind(table.parameters(), lr=1)
    return table, optimizer, manage(table, optimizer, Tracker("m", "memory://", **{"unit": "step"} | settings))


def step(table, optimizer, some):
    optimizer.zero_grad()
    table(torch.as_tensor(list(some), dtype=torch.int64)).sum().backward()
    optimizer.step()


@pytest.fixture(params=["small", "large"])
def size(request, monkeypatch):
    """A large model gets its rankings in the background, and uses them later."""
    monkeypatch.setattr(turnover, "LARGE_ROWS", turnover.LARGE_ROWS * (request.param == "small"))


@pytest.mark.parametrize("seed", range(2))
def test_a_row_changes_hands_only_when_it_is_needed_and_starts_afresh(seed, size):
    """Under SGD an id's weight is minus the sightings that it has had in its row, which a dict can follow."""
    chance, (table, optimizer, tracker) = random.Random(seed), managed(40, optim.SGD)
    follower, trained, pins = tracker.follower(), {}, {0, 10**18}
    tracker.pin("item", pins)
    for number in range(150):
        optimizer.zero_grad()
        pool, pending = chance.sample([10**18, *range(30 + number)], chance.choice([3, 10, 30])), set()
        for _ in range(chance.randint(1, 3)):  # the gradients accumulate
            table(ids(*(some := chance.choices(pool, k=20)))).sum().backward()
            pending.update(some)
            now = rows(table)
            assert pending | (pins & trained.keys()) <= now and len(now) == min(len(trained.keys() | pending), 40)
            trained = {id_: trained.get(id_, 0) + some.count(id_) for id_ in now}
        optimizer.step()
        assert (-table.weight[table.rows(ids(*trained)), 0]).tolist() == list(trained.values())
    tracker.evict()
    assert table.overflows == 0 and set(known(tracker, [10**18, *range(200)])) == trained.keys()
    assert set(follower.poll()["item"].tolist()).isdisjoint(trained) and follower.state_dict()["round"] > 20


def test_only_a_step_with_more_ids_than_rows_overflows():
    table, optimizer, _ = managed(10)
    for start, size, overflows in (0, 10, 0), (100, 10, 0), (200, 13, 3), (300, 10, 3):
        step(table, optimizer, range(start, start + size))
        assert (rows(table), table.overflows) == (set(range(start, start + 10)), overflows)


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_an_ordinary_checkpoint_resumes_bit_for_bit(settings, size, service, model):
    with Run(**settings) as unbroken:
        saves = [unbroken.train(stop).save() for stop in (1, 38, 85)]
        expected = unbroken.train(100).bits()
        assert unbroken.model.item.overflows == 0 and unbroken.load(saves[1]).train(100).bits() == expected
    for saved, url in zip(saves, ["memory://", "memory://", service.url], strict=True):
        with Run(model, url, **settings) as resumed:
            assert resumed.load(saved).train(100).bits() == expected


def test_the_order_has_been_learnt_by_then_and_explains_itself(service, model):
    from tests.processes import run

    with Run(model, service.url) as trained:
        trained.train(71)
        rates = trained.tracker.lookup("item", trained.model.item.ids()).rate
        assert rates.max() > 5 * rates[rates > 0].min()
        assert "times as often" in run("explain", "0", "--table", "item", "--model", model, "--url", service.url).stdout


@pytest.mark.parametrize("saves_tracker", [True, False])
def test_where_the_state_cannot_ride_the_user_saves_it_and_forgetting_costs_no_row(saves_tracker, caplog):
    with Run() as first, Run() as second:
        first.train(40)
        state, tracker = (
            copy.deepcopy(get_optimizer_state_dict(first.model, first.optimizer)),
            first.tracker.state_dict(),
        )
        second.model.load_state_dict(first.model.state_dict())
        set_optimizer_state_dict(second.model, second.optimizer, state)
        second.step = 40
        if saves_tracker:
            second.tracker.load_state_dict(tracker)
            assert second.train(60).bits() == first.train(60).bits() and not caplog.text
        else:
            assert rows(second.train(41).model.item) == rows(first.train(41).model.item)
            assert second.tracker.lookup("item", second.model.item.ids()).found.all()
            assert caplog.text.count("without a tracker's state") == 1


@pytest.mark.parametrize("zero_first", [True, False])
def test_steps_that_a_scaler_skips_hold_no_rows_and_lose_no_sighting(zero_first):
    def train(table, optimizer, steps):
        scaler = torch.amp.GradScaler("cpu")
        for number in steps:
            zero_first and optimizer.zero_grad()
            loss = table(8 * number + torch.arange(8)).sum() * (float("inf") if 3 <= number < 9 else 1)
            zero_first or optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

    table, optimizer, tracker = managed(24)
    train(table, optimizer, range(5))
    resumed, resumed_optimizer, _ = managed(24)
    resumed.load_state_dict(table.state_dict())
    resumed_optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    train(table, optimizer, range(5, 12))
    train(resumed, resumed_optimizer, range(5, 12))
    assert table.overflows == 0 and tracker.describe()["sightings"] == 96 and tracker.describe()["clock"] == 6
    torch.testing.assert_close(resumed.state_dict(), table.state_dict(), rtol=0, atol=0)


def test_with_several_optimizers_a_row_is_held_until_its_own_has_stepped():
    model = nn.ModuleDict({"a": DynamicEmbedding(4, 1), "b": DynamicEmbedding(4, 1), "dense": nn.Linear(1, 1)})
    dense, a, b = (optim.SGD(model[name].parameters()) for name in ("dense", "a", "b"))
    tracker = manage(model, [dense, a, b])
    for start in 0, 10:
        (model.a(start + torch.arange(4)) + model.b(start + torch.arange(4))).sum().backward()
        dense.step(), a.step()
    assert (rows(model.a), rows(model.b)) == ({10, 11, 12, 13}, {0, 1, 2, 3})
    b.step()
    assert tracker.describe()["clock"] == 2 and [("lastseen" in o.state_dict()) for o in (dense, a, b)].count(True) == 1


def test_a_ttl_and_a_removal_reset_at_once_also_in_a_plain_embedding():
    model = nn.ModuleDict({"item": DynamicEmbedding(100, 1), "shop": nn.Embedding(100, 1), "rank": nn.Embedding(3, 1)})
    optimizer = optim.Adagrad(model.parameters())
    tracker = manage(model, optimizer, Tracker("m", "memory://", unit="step", ttl=5, tables={"rank": {"ttl": None}}))
    for number in range(20):
        (model.item(ids(number)) + model.shop(input=ids(number)) + model.rank(ids(0))).sum().backward()
        if number == 19:
            tracker.remove("item", [17])
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        model.shop(ids(50))
    assert rows(model.item) == {14, 15, 16, 18, 19} and tracker.describe()["sizes"] == {"item": 5, "shop": 6, "rank": 0}
    assert optimizer.state[model.shop.weight]["sum"].flatten().nonzero().flatten().tolist() == list(range(14, 20))
    pickle.loads(pickle.dumps(model)).shop(ids(1))
    assert tracker.describe()["sightings"] == 40


def test_times_come_from_set_time_or_from_the_features():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.item, self.bag = DynamicEmbedding(50, 1), DynamicEmbeddingBag(50, 1)

        def forward(self, batch):
            return self.item(batch["features"]["b"].values()).sum()

    optimizer = optim.SGD((model := Model()).parameters())
    tracker = manage(model, optimizer, Tracker("m", "memory://", ttl="1d"))
    with pytest.raises(InvalidInput, match="set_time"):
        model.item(ids(1))
    tracker.set_time(5)
    model.item(ids(1))
    tracker.set_time(torch.tensor([10, 20]))
    model.item(ids(2, 3, 4, 5).view(2, 2)), model.bag(ids(1, 2, 3), ids(0, 2)), model.item(ids(6, 7, 8))
    model({"features": KeyedJaggedTensorWithTimestamp(["a", "b"], ids(0, 0, 11, 12), ids(1, 2, 31, 32))})
    optimizer.step()
    assert tracker.lookup("item", [1, 2, 3, 4, 5, 6, 11, 12]).last_seen.tolist() == [5, 10, 10, 20, 20, 20, 31, 32]
    assert tracker.lookup("bag", [1, 2, 3]).last_seen.tolist() == [10, 10, 20]
    refilled = KeyedJaggedTensorWithTimestamp(["a", "b"], ids(0, 0), ids(0, 0))
    for number in 41, 42, 43:
        refilled.values().fill_(number), refilled.timestamps.fill_(number)
        model({"features": refilled}), optimizer.step()
    assert tracker.lookup("item", [41, 42, 43]).last_seen.tolist() == [41, 42, 43]


def test_an_id_pinned_after_it_was_ranked_keeps_its_row(size):
    table, optimizer, tracker = managed(800)
    for start in range(0, 1840, 20):
        if start == 1240:
            tracker.pin("item", pins := table.ids().sort().values[:300])
        step(table, optimizer, range(start, start + 20))
    assert (table.rows(pins) > 0).all()


def test_embeddings_with_the_same_attribute_name_get_a_table_each():
    model = nn.ModuleDict({name: nn.ModuleDict({"embedding": DynamicEmbedding(5, 1)}) for name in ("user", "item")})
    assert set(manage(model, optim.SGD(model.parameters())).settings.tables) == {"user.embedding", "item.embedding"}


def test_training_goes_on_through_an_outage(service, model, size, monkeypatch):
    for module in "_tracking.turnover", "_sending.sender":
        monkeypatch.setattr(f"lastseen.{module}.RETRY_SECONDS", 0.5)
    monkeypatch.setitem(Tracker.evict.__kwdefaults__, "timeout", 0.5)
    with Proxy(service.url) as proxy, Run(model, proxy.url) as run:
        run.train(30)
        proxy.fail("hang")
        run.train(70)
        assert run.model.item.overflows == run.model.user.overflows == 0
        proxy.fail(None)
        run.tracker.flush()
        run.train(80).tracker.evict()
        assert run.tracker.describe()["sizes"] == ROWS and run.tracker.lookup("user", run.model.user.ids()).found.all()


def test_rare_ids_are_counted_in_the_sketch_and_admitted_from_it():
    table, optimizer, tracker = managed(100, admit_after=3, admit_sketch=100_000)
    for number in range(60):
        step(table, optimizer, [number % 20, *range(1000 + 50 * number, 1050 + 50 * number)])
    tracker.evict()
    assert set(range(20)) <= rows(table) and tracker.describe()["sizes"]["item"] == len(rows(table)) < 25


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((nn.Embedding(1, 1), optim.SGD([torch.ones(1)])), "holds nothing to manage"),
        ((DynamicEmbedding(1, 1), None), "needs the optimizer"),
        ((DynamicEmbedding(1, 1), optim.SGD([torch.ones(1)]), "memory://"), "tracker is a str"),
    ],
)
def test_what_cannot_be_managed_is_refused(arguments, message):
    with pytest.raises(InvalidInput, match=message):
        manage(*arguments)


def torchrec_model(tracked, device="cpu"):
    from torchrec import EmbeddingCollection, EmbeddingConfig
    from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingCollection
    from torchrec.modules.mc_modules import ManagedCollisionCollection

    from lastseen.torchrec import TrackedCollisionCollection, TrackedCollisionModule

    configs = [EmbeddingConfig(64, 4, "goods", feature_names=["item", "history"])]
    each = ManagedCollisionCollection({"goods": TrackedCollisionModule(64, device)}, configs)
    collisions = each if tracked == "modules" else TrackedCollisionCollection(configs)
    return ManagedCollisionEmbeddingCollection(
        EmbeddingCollection(configs, torch.device(device)), collisions, return_remapped_features=device == "cpu"
    )


def features(number, rank=0):
    values = torch.cat([20 * number + 10 * rank + torch.arange(4), torch.arange(4)]) + 10**12
    return needs.module("torchrec").KeyedJaggedTensor(
        ["item", "history"], values, lengths=torch.ones(8, dtype=torch.int32)
    )


@pytest.mark.parametrize("tracked", ["modules", "collection"])
def test_torchrec_under_its_own_optimizer(tracked):
    keyed = needs.module("torchrec.optim.keyed")
    model = torchrec_model(tracked)
    inner = keyed.KeyedOptimizerWrapper(dict(model.named_parameters()), optim.Adagrad)
    tracker = manage(model, optimizer := keyed.CombinedOptimizer([inner]))
    for number in range(1, 51):
        vectors, remapped = model(features(number))
        optimizer.zero_grad()
        sum(each.values().sum() for each in vectors.values()).backward()
        optimizer.step()
        assert remapped.values().all()
    tracker.evict()
    assert tracker.describe()["sizes"] == {"goods": 63} and known(tracker, [10**12], "goods") == {10**12: (50, 50)}
    assert sorted(next(iter(inner.state.values()))["sum"][:, 0].tolist()) == [0, *[1] * 59, *[50] * 4]


def test_lightning_needs_no_observe_and_resumes(tmp_path):
    from tests.client.test_lightning import EvictionCallback, fit

    def run(*arguments):
        trainer, model = fit(EvictionCallback(), torch.arange(40), *arguments, accumulate_grad_batches=2)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return model

    unbroken, _ = run(None, 2), run(None, 1)
    torch.testing.assert_close(run(tmp_path / "last.ckpt", 2).state_dict(), unbroken.state_dict(), rtol=0, atol=0)
    assert unbroken.item.overflows == 0 and len(unbroken.held[-1]) == 16


def check_two_ranks_train_as_one_does_and_resume_from_rank_0s_checkpoint(rank, folder, url):
    saved, expected = torch.load(folder / "one-rank.pt")
    with Run("two-ranks", url) as run:
        own = [None if run.train(30) and rank else run.save()]
        torch.distributed.broadcast_object_list(own)
        assert run.train(50).bits() == expected
        for checkpoint in own[0], saved:
            assert run.load(checkpoint).train(50).bits() == expected


def check_ddp_never_takes_a_row_that_only_the_other_rank_uses(rank, folder, url):
    model = nn.parallel.DistributedDataParallel(table := DynamicEmbedding(8, 2, table="item"))
    with manage(model, optimizer := optim.Adam(model.parameters()), Tracker("managed-ddp", url, unit="step")):
        for number in range(12):
            step(model, optimizer, range(4) if rank else range(10 * number, 10 * number + 4))
            assert rows(table) == {*range(4), *range(10 * number, 10 * number + 4)}
        two_ranks.same_on_both(model.state_dict())


def check_sharded_torchrec(rank, folder, url):
    from tests.client.test_torchrec_sharded import plans, shard

    model = shard(torchrec_model("modules", torch.device("meta")), {"goods": plans.row_wise()}, optim.Adagrad)
    with manage(model, model.fused_optimizer, Tracker("sharded", url, unit="step")) as tracker:
        for number in range(1, 31):
            vectors = model.module.sparse(features(number, rank))[0].wait()
            sum(each.values().sum() for each in vectors.values()).backward()
            model.fused_optimizer.step()
        tracker.evict()
        assert tracker.describe()["sizes"] == {"goods": 62} and known(tracker, [10**12], "goods") == {10**12: (30, 60)}
        assert not any(target.mapped.map.overflows[0] for target in tracker._targets)


CHECKS = [value for name, value in list(globals().items()) if name.startswith("check_")]


def test_on_two_ranks(service, tmp_path):
    needs.module("torchrec")
    with Run() as run:
        torch.save([run.train(30).save(), run.train(50).bits()], tmp_path / "one-rank.pt")
    if failure := next(filter(None, two_ranks.run(__name__, CHECKS, tmp_path, service.url).values()), None):
        pytest.fail(failure, pytrace=False)


def test_one_off_ids_do_not_keep_others_from_their_admission():
    table, optimizer, tracker = managed(50, admit_after=3)
    for number in range(120):
        step(table, optimizer, [number % 30, *range(1000 + 40 * number, 1040 + 40 * number)])
    tracker.evict()
    assert rows(table) == set(range(30))


def test_a_removed_id_that_returns_at_once_starts_from_nothing():
    table, optimizer, tracker = managed(8, optim.SGD)
    for number in range(6):
        number == 5 and tracker.remove("item", [1, 2])
        step(table, optimizer, [1, 2][number // 5 :])
    assert rows(table) == {2} and table.weight[table.rows(ids(2))].tolist() == [[-1, -1]]


def test_looking_at_a_gradient_does_not_give_up_its_rows():
    table, _, _ = managed(2)
    for _ in range(2):
        torch.autograd.grad(table(ids(1, 2)).sum(), table.weight)
    table(ids(3))
    assert rows(table) == {1, 2}


def test_a_frozen_table_is_left_alone_and_slips_are_refused():
    words = DynamicEmbedding.from_pretrained(torch.ones(2, 1), ids(1, 2)).requires_grad_(False)
    model = nn.ModuleDict({"words": words, "item": DynamicEmbedding(2, 1)})
    tracker = manage(model, optimizer := optim.SGD(model.parameters()))
    for number in range(3, 9):
        words(ids(number)), step(model.item, optimizer, [number])
    assert (rows(words), rows(model.item)) == ({1, 2}, {7, 8})
    with pytest.raises(InvalidInput, match=r"the managed tables are .'item'"):
        tracker.pin("items", [0])
    with pytest.raises(InvalidInput, match="call manage once"):
        manage(DynamicEmbedding(2, 1), optimizer)
    (twin := DynamicEmbedding(2, 1)).weight = model.item.weight
    with pytest.raises(InvalidInput, match="share one weight"):
        manage({"a": model.item, "b": twin}, optim.SGD(twin.parameters()))
