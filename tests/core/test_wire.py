"""The wire format, held to the safetensors library in both directions, and fuzzed."""

import ast
import json
import random

import numpy as np
import pytest
import safetensors
import safetensors.numpy
import xxhash
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from lastseen_core import wire
from lastseen_core.errors import Damaged, InvalidInput, TooLarge
from tests import needs

DTYPES = st.sampled_from(["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"])
ARRAYS = arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, max_dims=2, min_side=0, max_side=4))
TENSORS = st.dictionaries(st.text("abc é", max_size=3), ARRAYS, max_size=5)
NAMES = st.sampled_from(["", "a", "/", "~", "~0", "~1", "a/b", "0", "table", "__metadata__"])
TREES = st.recursive(
    ARRAYS | st.none() | st.integers(-(2**63), 2**63 - 1) | st.text(max_size=3),
    lambda below: st.dictionaries(NAMES, below) | st.lists(st.dictionaries(NAMES, below), max_size=2),
    max_leaves=8,
)
SAMPLE = {"keys": ["a"], "values": np.arange(3), "lengths": np.array([3], np.uint8), "t": [{"ids": np.arange(2)}]}


def plain(value):
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return list(map(plain, value)) if isinstance(value, list) else value


def framed(header, body=b""):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + body


@given(TENSORS)
def test_we_read_what_the_library_writes(tensors):
    data = safetensors.numpy.save(tensors, {"keys": '["user"]', "producer": "12", "sequence": "3"})
    assert plain(wire.decode(data)) == plain(tensors) | {"keys": ["user"], "producer": "12", "sequence": 3}


@given(TENSORS)
def test_the_library_reads_what_we_write(tensors):
    assert plain(safetensors.numpy.load(wire.encode(tensors | {"now": 5}))) == plain(tensors)


def test_the_library_finds_the_other_fields_in_the_metadata(tmp_path):
    document = {"now": None, "producer": "p", "tables": {"a/b": {"total": 2, "ids": np.arange(4)[::2]}}}
    (path := tmp_path / "reply").write_bytes(wire.encode(document))
    with safetensors.safe_open(path, "np") as opened:
        assert opened.metadata() == {"now": "null", "producer": "p", "tables": '{"a/b":{"total":2}}'}
        assert opened.get_tensor("tables/a~1b/ids").tolist() == [0, 2]


@given(TREES)
def test_any_document_comes_back_the_same(tree):
    assert plain(wire.unseal(wire.seal({"tree": tree}))) == {"tree": plain(tree)}


def test_arrays_are_aligned_even_when_the_header_is_not_padded():
    for name in "a", "ab", "abc":
        data = framed({name: {"dtype": "I64", "shape": [1], "data_offsets": [0, 8]}}, (7).to_bytes(8, "little"))
        assert (array := wire.decode(data)[name]).flags.aligned and array.tolist() == [7]


@pytest.mark.parametrize(
    "change",
    [
        {"data_offsets": [0, 8]},
        {"data_offsets": [-8, 0]},
        {"data_offsets": [16, 24]},
        {"shape": [2**39], "data_offsets": [8, 8 + 2**42]},
        {"shape": [-1, -1]},
        {"shape": [1, 1, 1]},
        {"shape": [True]},
        {"dtype": "BF16"},
        {"dtype": "O"},
    ],
)
def test_a_tensor_that_does_not_fit_the_body_is_refused(change):
    entry = {"dtype": "I64", "shape": [1], "data_offsets": [0, 8]}
    with pytest.raises(InvalidInput, match="tensor b"):
        wire.decode(framed({"a": entry, "b": entry | {"data_offsets": [8, 16]} | change}, bytes(16)))


def test_fuzzed_bodies_are_refused_or_read_as_the_library_reads_them():
    rng, outcomes = random.Random(0), set()
    for _ in range(10_000):
        data = bytearray(wire.encode(SAMPLE))
        for _ in range(rng.randint(1, 2)):
            at = rng.randrange(len(data))
            data[at : at + rng.choice([1, 1, 1, 0, 9])] = rng.choices(b'0123489-,/[]{}"IUF\0\xff', k=rng.choice([1, 0]))
        try:
            document = wire.decode(bytes(data))
        except (InvalidInput, TooLarge):
            outcomes.add("refused")
            continue
        outcomes.add("read")
        flat = {name: array for name, array in safetensors.numpy.load(bytes(data)).items() if "/" not in name}
        assert plain(flat).items() <= plain(document).items()
    assert outcomes == {"refused", "read"}


def test_any_damage_to_a_stored_value_is_noticed():
    data = wire.seal(SAMPLE)
    for at in range(len(data)):
        for damaged in data[:at], data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]:
            with pytest.raises(Damaged, match="checksum"):
                wire.unseal(damaged)


def test_a_later_format_is_refused_by_name():
    content = wire.encode({"format": 2})
    with pytest.raises(Damaged, match=r"format 2.*upgrade"):
        wire.unseal(content + xxhash.xxh3_64_digest(content))


def test_the_service_has_no_way_to_unpickle():
    for path in (path for part in ("core", "service") for path in (needs.ROOT / part).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = {getattr(node, "module", None), *(alias.name for alias in node.names)}
                assert not names & {"pickle", "cloudpickle", "dill", "shelve", "marshal"}, path
            elif isinstance(node, ast.Call):
                called = ast.unparse(node.func)
                assert called not in ("torch.load", "np.load") and not called.endswith("pipe.recv"), path
