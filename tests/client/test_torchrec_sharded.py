"""TorchRec's DistributedModelParallel on two gloo ranks."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn, optim
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.optim import _apply_optimizer_in_backward

from lastseen_core.errors import InvalidInput
from tests import needs
from tests.client import two_ranks
from tests.client.rounds import Rounds, changed_rows, ids

torchrec = needs.module("torchrec")
plans = needs.module("torchrec.distributed.sharding_plan")
wrappers = needs.module("torchrec.modules.mc_embedding_modules")
ours = needs.module("lastseen.torchrec")

CPU, META = torch.device("cpu"), torch.device("meta")
ROWS = 8


def configs(names, bagged=True):
    kind = torchrec.EmbeddingBagConfig if bagged else torchrec.EmbeddingConfig
    return [kind(name=name, feature_names=[name], num_embeddings=ROWS, embedding_dim=8) for name in names]


def shard(module, layout, fused):
    if fused:
        _apply_optimizer_in_backward(fused, module.parameters(), {"lr": 0.1})
    sharder = plans.get_module_to_default_sharders()[type(module)]
    plan = plans.construct_module_sharding_plan(module, layout, sharder, 2, 2, "cpu")
    plan = torchrec.distributed.types.ShardingPlan({"sparse": plan})
    return torchrec.distributed.DistributedModelParallel(
        nn.ModuleDict({"sparse": module}), device=CPU, plan=plan, sharders=[sharder]
    )


def step(model, names, values):
    lengths = ids(len(values)).repeat(len(names))
    output = model.module.sparse(torchrec.KeyedJaggedTensor(names, ids(*values).repeat(len(names)), lengths=lengths))
    output = (output[0] if isinstance(output, tuple) else output).wait()
    parts = output.values() if isinstance(output, dict) else [output]
    sum((part.values() + 1).square().sum() for part in parts).backward()


def whole(tensor):
    """A sharded tensor put together, on both ranks."""
    if not isinstance(tensor, ShardedTensor):
        return tensor.detach().clone()
    total = torch.zeros(tensor.size(), dtype=tensor.dtype)
    for piece in tensor.local_shards():
        place = zip(piece.metadata.shard_offsets, piece.metadata.shard_sizes, strict=True)
        total[tuple(slice(start, start + size) for start, size in place)] = piece.tensor.detach()
    dist.all_reduce(total)
    return total


def weights_and_state(model):
    """Every table's weights, and every tensor of the fused optimizer, by name."""
    named = {key: value for key, value in model.state_dict().items() if key.endswith(".weight")}
    for key, state in model.fused_optimizer.state_dict()["state"].items():
        named |= {f"{key}.{name}": value for name, value in state.items() if isinstance(value, ShardedTensor)}
    return {key: whole(value) for key, value in sorted(named.items())}


def check_every_sharding_resets_the_right_rows_and_fused_state(rank, folder):
    for bagged, fused in [(True, optim.Adagrad), (True, torchrec.optim.RowWiseAdagrad), (False, optim.Adagrad)]:
        layout = {"rows": plans.row_wise()} | ({"columns": plans.column_wise([0, 1])} if fused is optim.Adagrad else {})
        kind = torchrec.EmbeddingBagCollection if bagged else torchrec.EmbeddingCollection
        model = shard(kind(configs(layout, bagged), device=META), layout, fused)
        step(model, list(layout), range(ROWS))
        before = weights_and_state(model)
        Rounds(model).apply(dict.fromkeys(layout, (1, 6)))
        after = weights_and_state(model)
        assert len(after) == 2 * len(layout)
        for key in after:
            assert changed_rows(before[key], after[key]) == [1, 6], key
            assert (before[key] != after[key])[[1, 6]].all(), key
            assert key.endswith(".weight") or not after[key][[1, 6]].any()


def check_dense_kernels_reset_with_an_ordinary_optimizer(rank, folder):
    layout = {"copies": plans.data_parallel(), "one": plans.table_wise(1), "columns": plans.column_wise([0, 0])}
    model = shard(torchrec.EmbeddingBagCollection(configs(layout), device=META), layout, None)
    optimizer = optim.Adagrad(model.parameters())
    step(model, list(layout), range(ROWS))
    optimizer.step()
    before = weights_and_state(model)
    torch.manual_seed(rank)
    Rounds(model, optimizer).apply(dict.fromkeys(layout, (2,)))
    two_ranks.same_on_both(after := weights_and_state(model))
    assert [changed_rows(before[key], after[key]) for key in after] == [[2]] * 3
    sums = [state["sum"] for state in optimizer.state.values() if state["sum"].numel()]
    cleared = sorted((~total.any(dim=1)).nonzero().flatten().tolist() for total in sums)
    assert cleared == [[[2], [2, ROWS + 2]], [[2], [2]]][rank]


def managed(bagged, sharded=True):
    tables = configs(["user", "item"], bagged)
    collection = torchrec.EmbeddingBagCollection if bagged else torchrec.EmbeddingCollection
    kind = wrappers.ManagedCollisionEmbeddingBagCollection if bagged else wrappers.ManagedCollisionEmbeddingCollection
    device = META if sharded else CPU
    module = kind(collection(tables, device=device), ours.TrackedCollisionCollection(tables, device))
    if not sharded:
        return nn.ModuleDict({"sparse": module})
    return shard(module, {"user": plans.row_wise(), "item": plans.row_wise()}, optim.Adagrad)


def held(model, table):
    return model.sparse._managed_collision_collection._managed_collision_modules[table].ids().tolist()


def check_managed_collision_shards_by_row(rank, folder):
    for bagged in (True, False):
        model = managed(bagged)
        rounds = Rounds(model, tables={"user": {"admit_after": 2}})
        rounds.apply(admitted={"user": [-1, 4]})
        step(model, ["user", "item"], [[4, -1, 2**63 - 1], [-(2**63), 4, 7]][rank])
        assert held(model.module, "item") == [[-(2**63), 4], [-1, 7, 2**63 - 1]][rank]
        assert held(model.module, "user") == [[4], [-1]][rank]
        before = weights_and_state(model)

        rounds.apply({"item": [4, -1]})

        after = weights_and_state(model)
        assert [changed_rows(before[key], after[key]) for key in after] == [[2, 5], [2, 5], [], []]
        step(model, ["user", "item"], [10 + rank])
        assert held(model.module, "item") == [[-(2**63), 10], [11, 7, 2**63 - 1]][rank]

    dcp.save(model.state_dict(), checkpoint_id=folder / "sharded")
    resumed, single = managed(False), managed(False, sharded=False)
    for fresh in (resumed, single):
        dcp.load(state := fresh.state_dict(), checkpoint_id=folder / "sharded")
        fresh.load_state_dict(state)
    assert held(resumed.module, "item") == held(model.module, "item")
    assert held(single, "item") == [-(2**63), 10, 11, 7, 2**63 - 1]


def check_a_map_saved_from_other_shards_is_refused(rank, folder):
    single, model = managed(True, sharded=False), managed(True)
    single.sparse(torchrec.KeyedJaggedTensor(["user", "item"], ids(*range(7), 1), lengths=ids(7, 1)))
    dcp.save(single.state_dict(), checkpoint_id=folder / "single")
    dcp.load(state := model.state_dict(), checkpoint_id=folder / "single")
    with pytest.raises(InvalidInput, match="was not saved from 2 shards"):
        model.load_state_dict(state)


def check_unsharded_managed_collision_stays_the_same_on_replicas(rank, folder):
    torch.manual_seed(rank)
    model = managed(True, sharded=False)
    replica = nn.parallel.DistributedDataParallel(model.sparse)
    rounds = Rounds(replica, optimizer := optim.Adam(replica.parameters()))
    for values in ([[5, 6], [6, 7]], [[9, 9], [7, 8]]):
        pooled, _ = replica(torchrec.KeyedJaggedTensor(["user", "item"], ids(*values[rank]), lengths=ids(1, 1)))
        pooled.values().sum().backward()
        optimizer.step()
        rounds.apply({"item": [6]})
    assert (held(model, "user"), held(model, "item")) == ([5, 6, 7, 9], [8, 7, 9])
    two_ranks.same_on_both([model.state_dict(), optimizer.state_dict()["state"]])


CHECKS = [value for name, value in list(globals().items()) if name.startswith("check_")]


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    return two_ranks.run(__name__, CHECKS, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("check", CHECKS)
def test_on_two_ranks(check, failures):
    if failure := failures[check]:
        pytest.fail(failure, pytrace=False)
