"""What keeps a step from waiting for its device, as far as it can be shown with none. test_cuda.py has the rest."""

import contextlib
import random
from types import SimpleNamespace

import pytest
import torch
from torch import nn, optim

from lastseen import DynamicEmbedding, Tracker, freeze, manage
from lastseen._embeddings.new_rows import write_new_rows
from tests.client.test_cuda import STEP_KINDS, Towers, towers_batch


@pytest.fixture
def card(monkeypatch):
    """A pretended card, which holds the CPU tensors that are `put` on it, and counts the waits for them."""
    held, empty, numpy = {}, torch.empty, torch.Tensor.numpy
    card = SimpleNamespace(waits=0, put=lambda *some: held.update({t.untyped_storage().data_ptr(): t for t in some}))

    def holds(tensor):
        return tensor.layout == torch.strided and tensor.untyped_storage().data_ptr() in held

    def wait():
        card.waits += 1

    def read(tensor, **options):
        card.waits += holds(tensor)
        return numpy(tensor, **options)

    stream = SimpleNamespace(record_event=lambda: SimpleNamespace(synchronize=wait))
    monkeypatch.setattr(torch.Tensor, "is_cuda", property(holds), raising=False)
    monkeypatch.setattr(torch.Tensor, "is_cpu", property(lambda tensor: not holds(tensor)), raising=False)
    monkeypatch.setattr(torch.Tensor, "numpy", read, raising=False)
    monkeypatch.setattr(torch, "empty", lambda *shape, pin_memory=False, **more: empty(*shape, **more))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    return card


@STEP_KINDS
def test_the_lookups_of_a_step_share_one_wait_and_train_alike(card, options, settings):
    def train(put):
        torch.manual_seed(0)
        put(*(model := Towers(**options)).parameters())
        with manage(model, optimizer := optim.Adam(model.parameters()), Tracker("m", "memory://", **settings)):
            for step in range(30):
                users, features = towers_batch(step, "cpu")
                put(users, features["matrix"], features["keyed"].values(), features["keyed"].timestamps)
                optimizer.zero_grad()
                model(users, features).backward()
                optimizer.step()
        return model

    expected, model = train(lambda *_: None), train(card.put)
    assert card.waits == 30
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert not any(part._forward_pre_hooks or part._forward_hooks for part in freeze(model).modules())


@pytest.mark.parametrize("seed", range(10))
def test_a_lookup_sees_any_view_of_the_batch_as_it_is_then(card, seed):
    chance, looked_up = random.Random(seed), set()
    views = [lambda x: x[1:], lambda x: x.T, lambda x: x[:, ::2], lambda x: x[-1:].expand(2, -1), lambda x: x + 0]

    class Restless(nn.Module):
        def __init__(self):
            super().__init__()
            self.item = DynamicEmbedding(5000, 2)

        def forward(self, ids):
            for _ in range(6):
                view = chance.choice(views)(chance.choice(views)(chance.choice([ids, ids, buffer])))
                if chance.random() < 0.15:
                    ids[0].add_(10_000)
                self.item(view)
                looked_up.update(view.flatten().tolist())
                assert set(self.item.ids().tolist()) == looked_up
                if chance.random() < 0.1:
                    raise chance.choice([KeyboardInterrupt, ValueError])

    model, buffer = Restless(), torch.empty(8, 6, dtype=torch.int64)
    card.put(model.item.weight, buffer)
    with manage(model, optim.SGD(model.parameters())):
        for step in range(15):
            buffer.data.copy_(torch.arange(48).view(8, 6) + 100 * step)  # torch counts no change through `data`
            with contextlib.suppress(KeyboardInterrupt, ValueError):
                model(chance.choice([buffer, buffer[2:6], buffer[:, 1:5]]))


@STEP_KINDS
def test_with_ids_on_the_host_a_step_reads_nothing_from_its_device(options, settings):
    """Reading a meta tensor raises, exactly where a CUDA tensor would wait."""
    model = Towers(device="meta", **options)
    with manage(model, optimizer := optim.Adam(model.parameters()), Tracker("m", "memory://", **settings)) as tracker:
        for step in range(30):
            model(*towers_batch(step, "cpu"))
            for parameter in model.parameters():
                parameter.grad = torch.zeros_like(parameter)
            optimizer.step()
        assert tracker.describe()["round"] > 1


@pytest.mark.parametrize("shape", [(1, 1), (7, 3), (5000, 16), (40, 700)])
def test_the_kernel_writes_the_same_new_rows_as_tensors_do(shape):
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 0.03
    weight[::5, 0], weight[1::9, -1] = torch.nan, -torch.inf
    before, wide, lines = weight.clone(), weight.double(), torch.arange(0, len(weight), 3)
    for each in weight, wide:
        write_new_rows(each, lines, 7, None)
    torch.testing.assert_close(weight, wide.float(), rtol=0, atol=0, equal_nan=True)
    assert weight[lines].isfinite().all() and not (weight[lines] == before[lines]).any()
