"""Where an id map sets our modules apart from torch's: tracing, padding, repeated passes, averages and copies."""

import copy
import functools
import io

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.fx.experimental.proxy_tensor import make_fx
from torch.optim import swa_utils
from torch.utils.checkpoint import checkpoint

import lastseen
from lastseen import DynamicEmbedding, DynamicEmbeddingBag, InvalidInput, Tracker
from tests import needs
from tests.client.rounds import ids
from tests.client.test_like_torch import fit


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [DynamicEmbedding, DynamicEmbeddingBag])
@pytest.mark.parametrize(
    "convert",
    [
        lambda model, example: torch.jit.script(model),
        torch.jit.trace,
        lambda model, example: torch.fx.symbolic_trace(model),
        lambda model, example: make_fx(model)(*example),
        torch.export.export,
        functools.partial(torch.export.export, strict=True),
        lambda model, example: torch.compile(model, fullgraph=True, backend="eager")(*example),
        lambda model, example: torch.onnx.export(model, example, io.BytesIO(), dynamo=False),
        lambda model, example: torch.onnx.export(model, example, dynamo=True),
    ],
    ids=["script", "trace", "fx", "make_fx", "export", "strict export", "fullgraph", "old onnx", "onnx"],
)
def test_tracing_is_refused_and_names_freeze(kind, convert):
    needs.module("onnxscript")
    torch.compiler.reset()
    model = nn.Sequential(kind(4, 2))
    with pytest.raises(Exception, match=r"lastseen\.freeze"):
        convert(model, (ids(7, 8).view(1, 2),))
    assert not len(model[0].ids())


def test_a_mean_bag_gives_padding_no_share_and_no_row():
    bag = DynamicEmbeddingBag(2, 1, padding_idx=-(2**63), default_value=9.0)
    bag(ids(7, *[-(2**63)] * 3).view(1, 4)).sum().backward()
    assert (bag.ids().tolist(), bag.weight.grad.flatten().tolist()) == ([7], [0, 1, 0])
    assert bag.rows(ids(-(2**63))).tolist() == [-1]
    assert bag(ids(-(2**63), -(2**63)), ids(0, 2)).tolist() == [[0], [0]]


def test_the_row_whose_number_is_the_padding_id_is_reset_like_any_other():
    module = DynamicEmbedding(1, 2, padding_idx=1, init_fn=nn.init.ones_)
    optimizer = optim.SGD(module.parameters(), lr=1)
    with lastseen.manage(module, optimizer):
        for new in 5, 6:
            vectors = module(ids(1, new))
            assert vectors.tolist() == [[0, 0], [1, 1]]
            vectors.sum().backward()
            optimizer.step()


def test_padding_gets_no_row_from_an_admission_or_from_pretrained_vectors():
    module = DynamicEmbedding.from_pretrained(torch.tensor([[1.0], [2.0]]), ids(3, 0), padding_idx=0, capacity=2)
    spare = module.weight[2].item()
    with Tracker("m", "memory://", unit="step", admit_after=2) as tracker:
        tracker.attach({"item": module})
        tracker.observe({"item": ids(0, 0, 3, 3)})
        tracker.evict()
    assert (module.ids().tolist(), module(ids(0, 3)).tolist(), module.weight[2].item()) == ([3], [[0], [1]], spare)


@pytest.mark.parametrize("kind", [DynamicEmbedding, nn.Embedding])
def test_under_event_time_padding_is_not_observed_and_the_other_ids_keep_their_times(kind):
    model = nn.ModuleDict({"item": kind(10, 2, padding_idx=0)})
    optimizer = optim.SGD(model.parameters(), lr=1)
    with lastseen.manage(model, optimizer, Tracker("m", "memory://", ttl="1d")) as tracker:
        tracker.set_time(ids(100, 200))
        scale = torch.ones((), requires_grad=True)
        batch = ids(0, 0, 7, 8, 0, 9).view(2, 3)
        checkpoint(lambda scale: model.item(batch) * scale, scale, use_reentrant=True).sum().backward()
        optimizer.step()
        found = tracker.lookup("item", ids(0, 7, 8, 9))
    assert (found.count.tolist(), found.last_seen.tolist()[1:]) == ([0, 1, 1, 1], [100, 200, 200])


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_repeated_pass_finds_the_fallback_row_again_and_changes_nothing(reentrant):
    def run(call):
        torch.manual_seed(0)
        module, scale = DynamicEmbedding(2, 2), torch.ones((), requires_grad=True)
        optimizer = optim.SGD(module.parameters(), lr=0.1)
        with lastseen.manage(module, optimizer):
            for batch in ids(1, 2, 3, 3), ids(4, 2, 5):
                call(lambda scale, batch=batch: (module(batch) * scale).square().sum(), scale).backward()
                optimizer.step()
                optimizer.zero_grad()
        return module.state_dict(), scale.grad, module.overflows

    checkpointed = run(functools.partial(checkpoint, use_reentrant=reentrant))
    torch.testing.assert_close(checkpointed, run(lambda block, scale: block(scale)), rtol=0, atol=0)
    assert checkpointed[2] == 3


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_reentrant_checkpoint_allocates_nothing_while_gradients_are_off(mode):
    module, scale = DynamicEmbedding(2, 2), torch.ones((), requires_grad=True)
    with mode():
        assert not checkpoint(lambda scale: module(ids(1)) * scale, scale, use_reentrant=True).any()
    assert not len(module.ids())


def test_in_an_average_a_reused_row_starts_afresh():
    module = DynamicEmbedding(2, 1, init_fn=nn.init.zeros_)
    optimizer = optim.SGD(module.parameters(), lr=1)
    average = swa_utils.AveragedModel(module).eval()
    with lastseen.manage(module, optimizer):
        for batch, gain in (ids(1, 2), 100), (ids(1, 3), 2):
            optimizer.zero_grad()
            (-gain * module(batch)).sum().backward()
            optimizer.step()
            average.update_parameters(module)
    assert average(ids(1, 2, 3)).flatten().tolist() == [101, 0, 2]


@pytest.mark.filterwarnings("ignore")
def test_lightning_never_gives_an_id_the_average_of_the_id_that_had_its_row():
    module = DynamicEmbedding(1, 1, init_fn=nn.init.zeros_)
    callback = needs.module("lightning.pytorch.callbacks").EMAWeightAveraging(decay=0.0, update_every_n_steps=3)
    validated = fit(module, [callback], [ids(1)] * 4 + [ids(2)], managed=True)
    torch.testing.assert_close([validated[-1].item(), module.eval()(ids(2)).item()], [0.06, 0.06])


def test_an_average_that_is_kept_by_hand_warns_and_a_snapshot_does_not(caplog):
    module = DynamicEmbedding(100, 2)
    snapshot, average = copy.deepcopy(module).double().eval(), copy.deepcopy(module).eval()
    module(ids(7)).sum().backward()
    optim.SGD(module.parameters(), lr=1).step()
    snapshot(ids(7))
    assert not caplog.text
    average.weight.data.lerp_(module.weight.data, 0.1)
    average(ids(7))
    assert "use torch.optim.swa_utils.AveragedModel" in caplog.text


def test_a_module_with_a_process_group_can_be_copied():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        module = DynamicEmbedding(2, 2, process_group=dist.new_group())
        assert torch.equal(module(ids(7)), copy.deepcopy(module).eval()(ids(7)))
    finally:
        dist.destroy_process_group()


def test_a_smaller_checkpoint_is_assigned_to_a_larger_table_on_the_meta_device():
    small, large = DynamicEmbedding(1, 2), DynamicEmbedding(3, 2, device="meta", init_fn=nn.init.ones_)
    vector = small(ids(7))
    large.load_state_dict(small.state_dict(), assign=True)
    assert large(ids(7, 8)).tolist() == [*vector.tolist(), [1, 1]]


@pytest.mark.parametrize("capacity", [2, 3], ids=["full", "with a free row"])
def test_an_unknown_id_in_eval_mode_gives_the_default_value(capacity):
    module, loaded = (DynamicEmbedding(capacity, 1, default_value=0.5) for _ in range(2))
    module(ids(1, 2))
    loaded.load_state_dict(module.state_dict())
    assert [each.eval()(ids(9)).item() for each in (module, loaded)] == [0.5, 0.5]


class Remote(torch.Tensor):
    """Ids on an accelerator that we have no kernels for. They can be read only by copying them to the host."""

    @staticmethod
    def __new__(cls, held):
        self = torch.Tensor._make_wrapper_subclass(cls, held.shape, dtype=held.dtype, device="ipu")
        self.held = held
        return self

    def numpy(self, force=False):
        return self.cpu().numpy() if force else self.as_subclass(torch.Tensor).numpy()

    def cpu(self):
        return self.held.clone()

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise NotImplementedError(f"{function} on an unknown device")


def test_ids_on_an_unknown_accelerator_go_through_the_host():
    module = DynamicEmbedding(4, 2)
    optimizer = optim.SGD(module.parameters(), lr=0)
    with lastseen.manage(module, optimizer) as tracker:
        vectors = module(Remote(ids(9, -9)))
        optimizer.step()
        assert tracker.describe()["sightings"] == 2
    assert torch.equal(vectors, module.eval()(ids(9, -9)))


def test_a_lookup_inside_vmap_is_refused_with_the_remedy():
    with pytest.raises(InvalidInput, match=r"find module\.rows\(ids\) outside it"):
        torch.vmap(DynamicEmbedding(4, 2))(ids(1, 2))


def test_a_nested_tensor_is_refused_with_the_remedy():
    with pytest.raises(InvalidInput, match=r"pass its values\(\)"):
        DynamicEmbeddingBag(4, 2)(torch.nested.nested_tensor([ids(1, 2), ids(3)], layout=torch.jagged))
