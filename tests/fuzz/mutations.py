"""File mutators. Each takes a file's bytes, and returns the mutated bytes and a description."""

import copy
import io
import json
import pickle
import re
import zipfile

import safetensors.torch
import torch

EDGE_VALUES = [
    *(None, True, False, "", "x", "../x", "\0", "\ud800", "a" * 5000),
    *([], [None], [[]], ["x", 1], {}, {"x": 1}),
    *(-1, 0, 1, 3, 48, 10**5, 10**8, 2**31, 2**63, 10**400),
    *(0.5, 1e308, float("nan"), float("inf")),
]
NUMERIC_EDGE_VALUES = [value for value in EDGE_VALUES if type(value) in (int, float)]
TENSOR_MUTATIONS = {
    "empty": lambda x: x.new_empty(0),
    "a scalar": lambda x: x.new_ones(()),
    "shorter": lambda x: torch.atleast_1d(x)[1:],
    "with another axis": lambda x: x[None],
    "zeros": torch.zeros_like,
    "negative": lambda x: torch.full_like(x, -1 if x.is_signed() else 255),
    "large": lambda x: torch.full_like(x, 127),
    "NaN": lambda x: torch.full(x.shape, torch.nan),
    **{
        str(dtype): lambda x, dtype=dtype: x.to(dtype)
        for dtype in (torch.bool, torch.int8, torch.int64, torch.float8_e5m2)
    },
    "complex": lambda x: x.to(torch.complex64),
}
PICKLE_ONLY_MUTATIONS = {
    "sparse": lambda x: x.to_sparse(),
    "meta": lambda x: x.to("meta"),
    "expanded": lambda x: x.new_ones(()).expand(2**33),
    "a list": lambda x: x.tolist(),
}


def mutate_bytes(content, rng):
    # Most formats have their metadata in a header or a trailer.
    edge_size = min(len(content), 300)
    offset = rng.choice([rng.randrange(len(content)), rng.randrange(-edge_size, edge_size)])
    offset %= len(content)
    description, (inserted_bytes, skipped_count) = rng.choice(
        [
            ("cut", (b"", len(content))),
            ("flipped", (bytes([content[offset] ^ 1 << rng.randrange(8)]), 1)),
            ("zeroed", (bytes(64), 64)),
            ("made huge", (b"\xff\xff\xff\x7f", 4)),
            ("random", (rng.randbytes(4), 4)),
            ("dropped", (b"", rng.randint(1, 20))),
            ("nested", (b"[" * 5000, 0)),
            ("doubled", (content[offset : offset + 50], 0)),
        ]
    )
    return content[:offset] + inserted_bytes + content[
        offset + skipped_count :
    ], f"{description} at byte {offset}"


def _iter_json_paths(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from _iter_json_paths(value[key], (*path, key))


def _mutate_json_value(value, rng):
    """Mutate one node. Every key pattern is equally likely, however many layers repeat it."""
    root, paths_by_pattern = [value], {}
    for path in _iter_json_paths(value, (0,)):
        paths_by_pattern.setdefault(
            tuple(key for key in path if str(key).isidentifier()), []
        ).append(path)
    *parent_keys, key = path = rng.choice(rng.choice(list(paths_by_pattern.values())))
    parent = root
    for parent_key in parent_keys:
        parent = parent[parent_key]
    action = rng.random()
    if action < 0.15 and parent_keys:
        del parent[key]
        return root[0], f"{path[1:]} removed"
    edge_value = rng.choice(
        NUMERIC_EDGE_VALUES if type(parent[key]) is int and action > 0.5 else EDGE_VALUES
    )
    if action < 0.3 and isinstance(parent[key], dict):
        extra_key = rng.choice(["extra", "", "self", "num_labels", "tied_to", "0"])
        parent, key, path = parent[key], extra_key, (*path, extra_key)
    parent[key] = copy.deepcopy(edge_value)
    return root[0], f"{path[1:]} = {edge_value!r:.20}"


def mutate_json(content, rng):
    value, description = _mutate_json_value(json.loads(content), rng)
    return json.dumps(value).encode(), description


def mutate_safetensors_header(content, rng):
    end = 8 + int.from_bytes(content[:8], "little")
    header, description = mutate_json(content[8:end], rng)
    return len(header).to_bytes(8, "little") + header + content[end:], description


def _mutate_state_dict(tensors, rng, mutations):
    name, description = rng.choice(sorted(tensors)), rng.choice([*mutations, "removed", "copied"])
    if description == "copied":
        copy_name = rng.choice(["extra", f"{name}.x", f"{name.rpartition('.')[0]}.bias"])
        copy_name = rng.choice([copy_name, f"{name}_zero_point"])
        return tensors | {copy_name: tensors[name].clone()}, f"{name} copied to {copy_name}"
    tensor = tensors.pop(name)
    return tensors | (
        {} if description == "removed" else {name: mutations[description](tensor)}
    ), f"{name} {description}"


def mutate_safetensors_tensors(content, rng):
    tensors, description = _mutate_state_dict(
        safetensors.torch.load(content), rng, TENSOR_MUTATIONS
    )
    return safetensors.torch.save(tensors, {"format": "pt"}), description


def mutate_pickled_tensors(content, rng):
    is_zip = zipfile.is_zipfile(io.BytesIO(content))
    tensors = dict(torch.load(io.BytesIO(content), weights_only=is_zip))  # the test's own file
    tensors, description = _mutate_state_dict(
        tensors, rng, TENSOR_MUTATIONS | PICKLE_ONLY_MUTATIONS
    )
    torch.save(tensors, stream := io.BytesIO(), _use_new_zipfile_serialization=is_zip)
    return stream.getvalue(), description


def replace_pickle(content, rng):
    edge_value = rng.choice(EDGE_VALUES)
    torch.save(edge_value, stream := io.BytesIO())
    return rng.choice(
        [stream.getvalue(), pickle.dumps(edge_value, 2)]
    ), f"a pickle of {edge_value!r:.20}"


def mutate_npy_header(content, rng):
    shapes = ["()", "(0,)", "(-1, 4)", "(10000000000, 0)", "(2000000000, 4)", f"({10**30},)", "3"]
    dtypes = ["'O'", "'<c8'", "'>f4'", "'<f16'", "'<u8'", "'V0'", "'<U900000000'", "[('a', 'f4')]"]
    key, pattern, values = rng.choice([("shape", r"\(.*?\)", shapes), ("descr", "'.*?'", dtypes)])
    end, replacement = content.index(b"\n") + 1, f"'{key}': {rng.choice(values)}"
    header = re.sub(f"'{key}': {pattern}", replacement, content[10:end].decode()).encode()
    return content[:8] + len(header).to_bytes(2, "little") + header + content[end:], replacement


def mutate_npz_member(content, rng):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    name = rng.choice(sorted(members))
    members[name], description = rng.choice([mutate_bytes, mutate_npy_header])(members[name], rng)
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for member in members.items():
            archive.writestr(*member)
    return stream.getvalue(), f"{name}: {description}"


def mutate_json_line(content, rng):
    lines = content.splitlines()
    lines[1], description = mutate_json(lines[1], rng)
    return b"\n".join(lines), description


def insert_delimiters(content, rng):
    offset, delimiter = rng.randrange(len(content)), rng.choice(b'",;\t|\r\n\0\xff')
    repeat_count = rng.choice([1, 1, 3, 20_000])
    return content[:offset] + bytes([delimiter]) * repeat_count + content[
        offset:
    ], f"{repeat_count} of {delimiter} at byte {offset}"


MUTATORS_BY_SUFFIX = {
    ".json": [mutate_json] * 5,
    ".safetensors": [mutate_safetensors_header, *[mutate_safetensors_tensors] * 4],
    ".bin": [replace_pickle, *[mutate_pickled_tensors] * 3],
    ".pt": [replace_pickle, *[mutate_pickled_tensors] * 2],
    ".npy": [mutate_npy_header],
    ".npz": [mutate_npz_member],
    ".jsonl": [mutate_json_line, insert_delimiters],
    **{suffix: [insert_delimiters] for suffix in (".txt", ".csv", ".tsv")},
}


def mutate_file(path, rng):
    return rng.choice([mutate_bytes, *MUTATORS_BY_SUFFIX.get(path.suffix, ())])(
        path.read_bytes(), rng
    )
