"""What a compiled program does, read from the text of its optimised HLO."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

COLLECTIVE = re.compile("all-(reduce|gather|to-all)|reduce-scatter|collective-permute")
KERNELS = {"cudnn": "__cudnn$fmha", "splash": "splash_mha"}


class Instruction(NamedTuple):
    opcode: str
    result_bytes: int
    operands: list[str]
    attributes: str


Computations = dict[str, dict[str, Instruction]]


def attention_kernel(hlo: str) -> str | None:
    """Name the fused kernel that a program calls."""
    return next((name for name, call in KERNELS.items() if call in hlo), None)


def collectives(hlo: str) -> dict[str, dict[str, int]]:
    """Count the calls of each kind in a step, and the bytes that one device hands to them."""
    calls, sizes = Counter[str](), Counter[str]()
    for kind, times, size in _collectives(_parsed(hlo), "ENTRY", 1):
        calls[kind] += times
        sizes[kind] += times * size
    return {kind: {"calls": calls[kind], "bytes": sizes[kind]} for kind in sorted(calls)}


def _collectives(program: Computations, name: str, times: int) -> Iterator[tuple[str, int, int]]:
    for opcode, _, operands, attributes in program[name].values():
        if opcode.endswith("-done"):  # Its start has been counted.
            continue
        if kind := COLLECTIVE.match(opcode):
            yield kind[0], times, sum(program[name][each].result_bytes for each in operands)
        elif called := re.search(r"(?:body|calls|branch_computations)={?%([\w.-]+)", attributes):
            trips = re.search(r'known_trip_count":{"n":"(\d+)', attributes)
            yield from _collectives(program, called[1], times * int(trips[1] if trips else 1))


def _parsed(hlo: str) -> Computations:
    program: Computations = {}
    for is_entry, name, body in re.findall(r"(?ms)^(ENTRY )?%(\S+) \([^\n]*{$(.*?)^}", hlo):
        lines = re.findall(r"(?m)^ +(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)", body)
        program["ENTRY" if is_entry else name] = {
            result: Instruction(opcode, _bytes(shape), re.findall(r"%([\w.-]+)", operands), rest)
            for result, shape, opcode, operands, rest in lines
        }
    return program


def _bytes(shapes: str) -> int:
    arrays = re.findall(r"(?:pred|[a-z]+(\d+))\[([\d,]*)\]", shapes)
    return sum(
        int(bits or 8) * math.prod(map(int, re.findall(r"\d+", sizes))) // 8
        for bits, sizes in arrays
    )
