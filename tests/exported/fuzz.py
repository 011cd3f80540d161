"""Searches with exported decoders, and then with damaged copies that have a right checksum.

It runs without torch, as `python fuzz.py MODULE CORPUS COUNT SEED`, on the compiled module at the
path MODULE. CORPUS is a pickle that maps each file's path to some inputs for it.
"""

import collections
import faulthandler
import importlib.util
import json
import pickle
import random
import sys
from pathlib import Path

import numpy as np

import attnfast
from attnfast import heuristics
from attnfast.exported import storage

NUMBERS = [
    -(2**63),
    -(2**31),
    -2,
    -1,
    0,
    1,
    2,
    3,
    5,
    16,
    255,
    2**31,
    2**40,
    2**62,
    2**63 - 1,
    2**64,
]
ODD = [
    None,
    True,
    False,
    0.5,
    float("nan"),
    float("inf"),
    "",
    "s0",
    "int8",
    "9**9**9",
    [],
    {},
    [[]],
]


def options_of(draw):
    width = draw.choice([1, 2, 3, 9, 40])
    options = {"start": 1, "end": draw.choice([0, [0, 1]]), "max_length": draw.choice([2, 5, 20])}
    options |= {"beam": width, "n_best": draw.randint(1, width), "min_length": draw.randint(0, 2)}
    options |= {"no_repeat_ngram": draw.choice([0, 0, 1, 3]), "forbidden": draw.choice([[], [2]])}
    options |= {"log_softmax": draw.random() < 0.8, "length_penalty": draw.choice([0, 1, 3])}
    if draw.random() < 0.3:
        options |= {"temperature": 1.5, "top_k": draw.choice([0, 3]), "seed": 0}
        options["top_p"] = draw.choice([1, 0.8])
    return options


def load(path, draw):
    """These models are so small that few of their weights would be packed."""
    heuristics.FEWEST_PACKED_OUTPUTS = draw.choice([1, 1000])
    return attnfast.load(path)


def search_validly(decoder, inputs, draw):
    count = len(decoder.generate(inputs, start=1, end=0, max_length=0))
    for _ in range(12):
        options = options_of(draw) | {"max_length": [draw.randint(2, 20) for _ in range(count)]}
        options["prefix"] = [[2] * draw.randint(0, 2) for _ in range(count)]
        assert len(decoder.generate(inputs, **options)) == count


def places_in(part, path=()):
    """Each container of the JSON and a key of it, with the names that lead there."""
    for key in part if isinstance(part, dict) else range(len(part)):
        yield part, key, (own := (*path, key)[-2:] if isinstance(key, str) else (*path[-2:], key))
        if isinstance(part[key], dict | list):
            yield from places_in(part[key], own)


def damage_json(described, draw):
    places = list(places_in(described))
    if draw.random() < 0.6:  # these pass more of the loader's checks, and so reach the kernels
        places = [x for x in places if "view" in x[2] or "arguments" in x[2] or "name" in x[2]]
    container, key, path = draw.choice(places or list(places_in(described)))
    old, kind = container[key], draw.random()
    if kind < 0.45:
        others = [(a, b) for a, b, other_path in places if other_path[-1] == path[-1]] or [(ODD, 0)]
        other, other_key = draw.choice(others)
        container[key] = json.loads(json.dumps(other[other_key]))
    elif kind < 0.85 and type(old) is int:
        container[key] = draw.choice([old + 1, old - 1, 2 * old, old // 2, draw.choice(NUMBERS)])
    elif kind < 0.7 and isinstance(old, list) and old:
        draw.choice([old.reverse, old.pop, lambda: old.append(old[0]), lambda: draw.shuffle(old)])()
    elif kind < 0.9:
        container[key] = json.loads(json.dumps(draw.choice(ODD + NUMBERS)))
    else:
        del container[key]


def damage_an_array(arrays, draw):
    old = arrays[name := draw.choice(sorted(arrays))]
    noise = np.frombuffer(draw.randbytes(old.nbytes), np.uint8).view(old.dtype)
    other_dtype = old.reshape(-1).view(np.uint8)[: old.nbytes // 4 * 4].view(np.int32)
    halved, emptied = old.reshape(-1)[: old.size // 2], old.reshape(-1)[:0]
    arrays[name] = draw.choice([noise, noise, other_dtype, halved, emptied, np.zeros_like(old)])


def outcome_of(path, inputs, draw):
    """Any exception but those that the manual names is left to end the process."""
    try:
        decoder = load(path, draw)
    except ValueError as error:
        assert "is damaged" in str(error), error
        return "not loaded"
    try:
        for own in draw.sample(inputs, 2):
            decoder.generate(own, **options_of(draw))
    except (IndexError, TypeError, ValueError) as error:
        assert "a program needs" not in str(error) or "is damaged" in str(error), error
        return "damaged" if "is damaged" in str(error) else "bad input"
    return "searched"


def main(module, corpus, count, seed):
    spec = importlib.util.spec_from_file_location("attnfast._cpu", module)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    files, damaged = pickle.loads(Path(corpus).read_bytes()), Path(f"{corpus}.{seed}.damaged")
    for path, inputs in files.items():
        draw = random.Random(seed)
        for own in inputs:
            search_validly(load(path, draw), own, draw)
    contents, outcomes = {path: storage.unpacked(path) for path in files}, collections.Counter()
    for number in range(int(count)):
        faulthandler.dump_traceback_later(300, exit=True)  # a hang
        draw = random.Random(f"{seed} {number}")
        text, arrays = contents[path := draw.choice(list(files))]
        described, arrays = json.loads(text), dict(arrays)
        for _ in range(draw.choice([1, 1, 1, 2, 3])):
            damage_an_array(arrays, draw) if draw.random() < 0.1 else damage_json(described, draw)
        damaged.write_bytes(storage.packed(json.dumps(described), arrays))  # kept after a crash
        outcomes[outcome_of(damaged, files[path], draw)] += 1
    assert "torch" not in sys.modules
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:])
