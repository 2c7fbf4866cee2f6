"""A small model under `manage`, whose every bit can be compared."""

import io

import torch
import torch.distributed as dist
from torch import nn

from lastseen import DynamicEmbedding, DynamicEmbeddingBag, Tracker, manage

ROWS = {"user": 120, "item": 200}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.user, self.item = DynamicEmbedding(ROWS["user"], 2), DynamicEmbeddingBag(ROWS["item"], 2, mode="sum")

    def forward(self, users, items):
        """Gradients are whole numbers, so that any number of ranks sums them alike."""
        vectors = self.user(users)
        weighted = vectors * (users % 5 - 2)[:, None].to(vectors.device)
        return weighted.sum() + self.item(items).sum() - self.item(items[:, :1]).sum()


def batch(step, samples=16):
    chance = torch.Generator().manual_seed(step)
    skewed = (torch.rand(samples, 3, generator=chance) ** 3 * 1500).long()
    rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    return (4 * step + skewed[rank::world, 0] // 10), skewed[rank::world, 1:] * 10**15


class Run:
    def __init__(self, name="m", url="memory://", *, device="cpu", ids_on=None, **settings):
        torch.manual_seed(0)
        self.model, self.step, self.ids_on = Model().to(device), 0, ids_on or device
        self.optimizer = torch.optim.Adagrad(self.model.parameters(), lr=0.1)
        self.tracker = manage(self.model, self.optimizer, Tracker(name, url, **{"unit": "step"} | settings))

    def train(self, until):
        while self.step < until:
            self.step += 1
            if self.tracker.unit != "step":
                self.tracker.set_time(1000 + self.step)
            self.optimizer.zero_grad()
            self.model(*(ids.to(self.ids_on) for ids in batch(self.step))).backward()
            for parameter in self.model.parameters() if dist.is_initialized() else ():
                dist.all_reduce(parameter.grad)
            self.optimizer.step()
        return self

    def save(self):
        torch.save([self.model.state_dict(), self.optimizer.state_dict(), self.step], saved := io.BytesIO())
        return saved.getvalue()

    def load(self, data, map_location=None):
        model, optimizer, self.step = torch.load(io.BytesIO(data), map_location, weights_only=True)
        self.optimizer.load_state_dict(optimizer)
        self.model.load_state_dict(model)
        return self

    def bits(self):
        sums = [state["sum"] for state in self.optimizer.state.values()]
        return [tensor.numpy(force=True).tobytes() for tensor in (*self.model.state_dict().values(), *sums)]

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.tracker.__exit__(*error)
