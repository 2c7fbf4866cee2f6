"""A stream of ever new ids, in a table that stops growing.

python examples/plain_loop.py
"""

import os

import torch
from torch import nn

from lastseen import DynamicEmbedding, Tracker

model = nn.ModuleDict({"item": DynamicEmbedding(1000, 16), "score": nn.Linear(16, 1)})
optimizer = torch.optim.Adagrad(model.parameters(), lr=0.1)

with Tracker("plain-loop", url=os.getenv("LASTSEEN_URL", "memory://"), unit="step", ttl=30, reset=True) as tracker:
    tracker.attach(model, optimizer)  # `model.item` follows the table "item"
    for step in range(1, 301):
        items = 10**15 + 10 * step + torch.randint(200, (64,))  # each id is in fashion for 20 steps
        tracker.observe({"item": items})

        loss = nn.functional.mse_loss(model.score(model.item(items)).flatten(), (items % 2).float())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

        if step % 20 == 0:
            evicted = tracker.evict()["item"]
            print(f"step {step}: evicted {len(evicted)}, holding {len(model.item.ids())}")

print(f"lookups that found the table full: {model.item.overflows}")
