"""Replicated embeddings on two gloo ranks, driven by a tracker and the real service."""

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from lastseen import DynamicEmbedding, DynamicEmbeddingBag, Tracker
from lastseen_core.errors import Conflict
from tests.client import two_ranks
from tests.client.rounds import Rounds, ids


class Model(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.raw = DynamicEmbedding(6, 4, table="item", sparse=sparse)
        self.bag = DynamicEmbeddingBag(6, 4, table="item", sparse=sparse)
        self.item = nn.Embedding(64, 4, sparse=sparse)

    def forward(self, items):
        return sum(part.sin().sum() for part in (self.raw(items), self.bag(items, ids(0)), self.item(items)))


def learn(model, optimizer, items):
    optimizer.zero_grad()
    model(items).backward()
    optimizer.step()


def check_an_id_that_only_one_rank_still_sees_is_kept_and_the_ranks_stay_identical(rank, folder, url):
    for sparse, kind in [(False, optim.Adam), (True, optim.SparseAdam)]:
        torch.manual_seed(rank)
        model = DistributedDataParallel(module := Model(sparse))
        optimizer = kind(model.parameters())
        with Tracker(f"replicas-{sparse}", url=url, unit="step", ttl=3) as tracker:
            tracker.attach(model, optimizer)
            evicted = []
            for step in range(1, 13):
                items = ids(7, 8) if step == 1 else ids(7) if rank else ids(20 + step) if step % 2 else ids()
                tracker.observe({"item": items})
                learn(model, optimizer, items)
                if step % 3 == 0:
                    evicted += tracker.evict()["item"].tolist()
        assert evicted == [8, 23, 25, 27]
        assert sorted(module.raw.ids().tolist()) == sorted(module.bag.ids().tolist()) == [7, 29, 31]
        assert module.raw.overflows == 0
        assert not optimizer.state[module.item.weight]["exp_avg"][evicted].any()
        two_ranks.same_on_both([model.state_dict(), optimizer.state_dict()["state"]])


def check_counts_add_up_across_ranks_for_admission_and_weak_rows_go_on_both(rank, folder, url):
    model = DistributedDataParallel(module := DynamicEmbedding(4, 2, table="item", init_fn=nn.init.ones_))
    with Tracker("admission", url=url, unit="step", admit_after=2) as tracker:
        tracker.attach(model)
        tracker.observe({"item": ids(1, 2, 10 + rank)})
        tracker.evict()
        assert module.ids().tolist() == [1, 2]
        module.weight.data[1] = 0
        assert module.evict_weak(tracker, norm=0.1)["item"].tolist() == [1]
        assert module.ids().tolist() == [2]


def check_one_rank_may_evaluate_alone(rank, folder, url):
    module = DynamicEmbedding(4, 2)
    module(ids(rank))
    if rank:
        assert module.eval()(ids(0, 5)).any(dim=1).tolist() == [True, False]
    module.train()(ids(3 - rank))
    assert module.ids().tolist() == [0, 1, 2, 3]


def check_a_module_in_a_group_of_its_own_is_not_shared(rank, folder, url):
    module = DynamicEmbedding(4, 2, process_group=[dist.new_group([each]) for each in range(2)][rank])
    module(ids(rank))
    assert module.ids().tolist() == [rank]


def check_a_checkpoint_loaded_on_one_rank_only_is_noticed_on_both(rank, folder, url):
    trained, module = DynamicEmbedding(4, 2), DynamicEmbedding(4, 2)
    trained(ids(1, 2))
    if rank == 0:
        module.load_state_dict(trained.state_dict())
    with pytest.raises(Conflict, match="every rank must load the same checkpoint"):
        module(ids(3))


def check_state_split_by_zero_redundancy_is_reset(rank, folder, url):
    model = DistributedDataParallel(Model(sparse=False))
    optimizer = ZeroRedundancyOptimizer(model.parameters(), optim.Adam)
    learn(model, optimizer, ids(5, 6))
    Rounds(model, optimizer).apply({"item": [5]})
    assert {int(state["exp_avg"].any(dim=1).sum()) for state in optimizer.optim.state.values()} == {1}


CHECKS = [value for name, value in list(globals().items()) if name.startswith("check_")]


def test_replicas_on_two_ranks(service, tmp_path):
    if failure := next(filter(None, two_ranks.run(__name__, CHECKS, tmp_path, service.url).values()), None):
        pytest.fail(failure, pytrace=False)
