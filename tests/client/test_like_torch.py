"""torch's embeddings and ours go through the same treatment, and must give the same results.

Every row starts from the same vector, so it does not matter which row an id gets. New ids arrive at every step.
"""

import copy
import functools
import io
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as wrappers
from torch.distributed.fsdp import fully_shard
from torch.optim import swa_utils
from torch.utils import checkpoint as checkpointing
from torch.utils.checkpoint import checkpoint

import lastseen
from lastseen import DynamicEmbedding, DynamicEmbeddingBag, Tracker
from tests import needs

ROWS, WIDTH, STEPS = 40, 4, 6
CHANCE = torch.Generator().manual_seed(0)
BATCHES = [torch.randint(6 * step + 6, (5, 3), generator=CHANCE) * (torch.arange(3) != step) for step in range(STEPS)]
SEEN = torch.cat(BATCHES)
SPREAD = -0x61C8864680B583EB


def same_rows(weight):
    with torch.no_grad():
        return weight.copy_(torch.tensor([0.5, -1.0, 1.5, 0.25], device=weight.device))


class Model(nn.Module):
    def __init__(self, ours, bag, **options):
        super().__init__()
        self.spread = SPREAD if ours else 1
        if ours:
            self.item = (DynamicEmbeddingBag if bag else DynamicEmbedding)(ROWS, WIDTH, init_fn=same_rows, **options)
        else:
            self.item = (nn.EmbeddingBag if bag else nn.Embedding)(ROWS, WIDTH, **options)
            same_rows(self.item.weight)
            self.item._fill_padding_idx_with_zero()
        torch.manual_seed(0)
        self.head = nn.Linear(WIDTH, 2)

    def forward(self, ids, scale=1.0):
        return self.head(self.item(ids * self.spread) * scale).tanh()


class Case:
    """Makes one side's models and trains them."""

    def __init__(self, ours, bag, managed):
        self.model = functools.partial(Model, ours, bag)
        self.bag, self.managed, self.trackers = bag, managed, []

    def optimizer(self, model, kind=optim.Adagrad, **options):
        optimizer = kind(model.parameters(), lr=0.1, **options)
        if self.managed:
            self.trackers.append(lastseen.manage(model, optimizer))
        return optimizer

    def train(self, model, batches=BATCHES, *, call=None, optimizer=None, before_step=None, after_step=None):
        """Each step's output, and then the model's for every id that it has seen."""
        optimizer, results = optimizer or self.optimizer(model), []
        for batch in batches:
            optimizer.zero_grad()
            results.append((call or model)(batch))
            (results[-1].float() - 0.3).square().sum().backward()
            results.append(before_step and before_step())
            optimizer.step()
            results.append(after_step and after_step())
        if self.managed:
            counts = torch.cat(batches).flatten().bincount(minlength=ROWS)
            counts[0] *= next(m for m in model.modules() if hasattr(m, "padding_idx")).padding_idx is None
            assert self.trackers[-1].lookup("item", torch.arange(ROWS) * SPREAD).count.tolist() == counts.tolist()
        return [*results, evaluated(model, torch.cat(batches))]


def evaluated(model, ids=SEEN):
    with torch.no_grad():
        result = model.eval()(ids)
    model.train()
    return result


TREATMENTS = {}


def treatment(function=None, **variants):
    """Register a function of a `Case`, once for each variant of its second argument."""
    if function is None:
        return functools.partial(treatment, **variants)
    for name, value in (variants or {"": None}).items():
        run = (lambda case, value=value: function(case, value)) if variants else function
        TREATMENTS[f"{function.__name__} {name}".strip()] = run


@treatment(
    plain={},
    padding={"padding_idx": 0},
    max_norm={"max_norm": 1.2},
    l1_norm_and_padding={"max_norm": 2.0, "norm_type": 1.0, "padding_idx": 0},
    sparse={"sparse": True},
    sparse_padding={"sparse": True, "padding_idx": 0},
)
def options(case, given):
    return case.train(case.model(**given))


@treatment(sum="sum", max="max")
def padded_pooling(case, mode):
    return case.train(case.model(padding_idx=0, **({"mode": mode} if case.bag else {"scale_grad_by_freq": True})))


def through_torch_save(model):
    torch.save(model, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


@treatment(deepcopy=copy.deepcopy, pickle=lambda model: pickle.loads(pickle.dumps(model)), save=through_torch_save)
def copying(case, duplicate):
    model = case.model(padding_idx=0)
    first, twin = case.train(model, BATCHES[:3]), duplicate(model)
    rest = case.train(model, BATCHES[3:])
    return first, rest, evaluated(twin, torch.cat(BATCHES[:3])), case.train(twin, BATCHES[:2:-1])


@treatment(
    swa={},
    ema={"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.7)},
    buffers={"avg_fn": swa_utils.get_ema_avg_fn(0.7), "use_buffers": True},
)
def averaging(case, given):
    model = case.model()
    average = swa_utils.AveragedModel(model, **given)
    case.train(model, after_step=lambda: average.update_parameters(model))
    restored = swa_utils.AveragedModel(case.model(), **given)
    restored.load_state_dict(average.state_dict())
    return evaluated(average), evaluated(restored), lastseen.freeze(average)(SEEN)


@treatment
def averaging_saved_checkpoints(case):
    model, reader, saved = case.model(), case.model(), []
    case.train(model, after_step=lambda: saved.append(copy.deepcopy(model.state_dict())))
    average = swa_utils.AveragedModel(case.model())
    for state in saved:
        reader.load_state_dict(state)
        average.update_parameters(reader)
    return evaluated(average)


def fit(model, callbacks, batches, managed, epochs=1):
    """Returns what validation gave."""
    lightning, validated = needs.module("lightning"), []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return (self.model(batch) - 0.3).square().sum()

        def validation_step(self, batch):
            validated.append(self.model(batch))

        def configure_optimizers(self):
            return optim.SGD(self.parameters(), lr=0.1)

    managing = [needs.module("lastseen.lightning").EvictionCallback()] if managed else []
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_checkpointing", "enable_model_summary"], False)
    trainer = lightning.Trainer(
        max_epochs=epochs, accelerator="cpu", callbacks=callbacks + managing, num_sanity_val_steps=0, **quiet
    )
    trainer.fit(Module(), *(torch.utils.data.DataLoader(each, batch_size=None) for each in (batches, batches)))
    for callback in managing:
        callback.tracker.close()
    return validated


@treatment(
    ema=lambda callbacks: callbacks.EMAWeightAveraging(decay=0.7, update_every_n_steps=4),
    swa=lambda callbacks: callbacks.StochasticWeightAveraging(0.05, swa_epoch_start=1, device=None),
)
def averaging_by_lightning(case, make):
    model = case.model()
    return fit(model, [make(needs.module("lightning.pytorch.callbacks"))], BATCHES, case.managed, 3), evaluated(model)


def selective():
    return checkpointing.create_selective_checkpoint_contexts([torch.ops.aten.addmm.default])


def nested(model, *arguments):
    return checkpoint(lambda *inner: checkpoint(model, *inner, use_reentrant=True), *arguments, use_reentrant=True)


@treatment(
    reentrant=functools.partial(checkpoint, use_reentrant=True),
    plain=functools.partial(checkpoint, use_reentrant=False),
    selective=functools.partial(checkpoint, use_reentrant=False, context_fn=selective),
    nested=nested,
    wrapper=lambda model, *arguments: wrappers.checkpoint_wrapper(model)(*arguments),
    reentrant_wrapper=lambda model, *args: wrappers.checkpoint_wrapper(model, wrappers.CheckpointImpl.REENTRANT)(*args),
    offload=lambda model, *arguments: wrappers.offload_wrapper(model)(*arguments),
)
def activation_checkpointing(case, run):
    model, scale = case.model(padding_idx=0), torch.ones((), requires_grad=True)
    return case.train(model, call=lambda ids: run(model, ids, scale)), scale.grad


@treatment
def a_checkpoint_wrapper_on_the_embedding(case):
    model = case.model()
    wrappers.apply_activation_checkpointing(model, check_fn=lambda module: hasattr(module, "padding_idx"))
    return case.train(model), lastseen.freeze(model)(SEEN)


@treatment
def compiling(case):
    torch.compiler.reset()
    return case.train(torch.compile(case.model(), backend="aot_eager"))


@treatment
def autocast(case):
    model = case.model(padding_idx=0)
    return case.train(model, call=torch.autocast("cpu", torch.bfloat16)(model))


@treatment(double=torch.float64, bfloat16=torch.bfloat16)
def casting(case, dtype):
    model = case.model()
    first = case.train(model, BATCHES[:3])
    return first, evaluated(model.to(dtype), BATCHES[0]), case.train(model.double(), BATCHES[3:])


@treatment(assign=True, to_empty=False)
def the_meta_device(case, assign):
    case.train(trained := case.model(), BATCHES[:3])
    with torch.device("meta"):
        model = case.model()
    (model if assign else model.to_empty(device="cpu")).load_state_dict(trained.state_dict(), assign=assign)
    return evaluated(model, BATCHES[2]), case.train(model, BATCHES[3:])


@treatment
def skip_init(case):
    model = case.model()
    model.item = nn.utils.skip_init(type(model.item), ROWS, WIDTH, padding_idx=0)
    same_rows(model.item.weight).data[0] = 0
    return case.train(model)


@treatment
def another_default_device(case):
    model = case.model()
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    with torch.device("meta"):
        tracker = case.managed and lastseen.manage(model, optimizer, Tracker("m", "memory://", unit="step", ttl=99))
        for batch in BATCHES:
            model(batch).sum().backward()
            optimizer.step()
            assert not tracker or tracker.evict() is not None
        served = lastseen.freeze(model)
    case.trackers += [tracker] if tracker else []
    return served(SEEN)


@treatment(norm=nn.utils.clip_grad_norm_, value=nn.utils.clip_grad_value_)
def clipping(case, clip):
    model = case.model()
    return case.train(model, before_step=lambda: clip(model.parameters(), 0.2))


@treatment
def functional_calls(case):
    model = case.model()
    return case.train(model, call=lambda ids: torch.func.functional_call(model, dict(model.named_parameters()), ids))


@treatment
def fsdp2_around_the_dense_part(case):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model = case.model()
        fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (1,)), ignored_params={model.item.weight})
        return case.train(model, optimizer=case.optimizer(model, foreach=False))
    finally:
        dist.destroy_process_group()


@functools.cache
def by_torch(name, bag):
    return TREATMENTS[name](Case(ours=False, bag=bag, managed=False))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("managed", [False, True], ids=["alone", "managed"])
@pytest.mark.parametrize("bag", [False, True], ids=["embedding", "bag"])
@pytest.mark.parametrize("name", TREATMENTS)
def test_ours_gives_what_torch_gives(name, bag, managed, caplog):
    case = Case(ours=True, bag=bag, managed=managed)
    results = TREATMENTS[name](case)
    for tracker in case.trackers:
        tracker.close()
    rounded = {"rtol": 1e-5, "atol": 1e-5} if name.startswith("casting") else {}  # they began as float32
    torch.testing.assert_close(results, by_torch(name, bag), **rounded)
    assert "this copy of table" not in caplog.text
