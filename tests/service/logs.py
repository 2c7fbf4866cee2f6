"""Short ways to read a log back."""

from lastseen_service.datasets.reader import Dataset

T = 1_700_000_000  # 2023-11-14 22:13:20 UTC
ROWS = [(7, T), (8, T + 1), (7, T + 2)]


def sightings(log):
    return [pair for chunk in log.chunks() for pair in zip(chunk.ids.tolist(), chunk.times.tolist(), strict=True)]


def read(path, item="item", time="ts", **options):
    return sightings(Dataset([path], time=time, ids=[item], **options))
