"""Find the non-local names that a function's bytecode reads, assigns and mutates."""

import dis
import functools
from types import CodeType
from typing import NamedTuple

ANY_KEY = "*"
WRITE_OPERATIONS = ("STORE_SUBSCR", "STORE_ATTR", "DELETE_SUBSCR")
MUTATING_METHODS = (
    *("add", "append", "extend", "insert", "setdefault", "update"),
    *("clear", "discard", "move_to_end", "pop", "popitem", "remove"),
)


class NameChain(NamedTuple):
    """One read of a dotted name, such as `helper.SETTINGS`."""

    names: list[str]
    written_keys: set[str]
    """The literal key or attribute that the expression writes to, or else `ANY_KEY`."""


@functools.cache
def read_names(code: CodeType) -> tuple[list[NameChain], set[str]]:
    """Return the non-local dotted names that `code` reads, and the names that it assigns."""
    chains, assigned_names, is_in_chain = list[NameChain](), set[str](), False
    # The instructions of `name[key] = value` and `name[key].append` start at the column of `name`.
    chain_by_start, key_by_start = dict[object, NameChain](), dict[object, str]()
    instructions = [item for item in dis.get_instructions(code) if item.opname != "EXTENDED_ARG"]
    for instruction, following in zip(instructions, [*instructions[1:], None], strict=True):
        operation, name, span = instruction.opname, instruction.argval, instruction.positions
        start = span and (span.lineno, span.col_offset)
        is_mutating_call = operation == "LOAD_ATTR" and name in MUTATING_METHODS
        if operation in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF"):
            chains.append(NameChain([name], set()))
            chain_by_start[chain_start := start], is_in_chain = chains[-1], True
        elif operation == "LOAD_ATTR" and is_in_chain:
            chains[-1].names.append(name)
            start = chain_start
        else:
            is_subscript = following and following.opname in ("STORE_SUBSCR", "BINARY_OP", "COPY")
            if is_in_chain and operation == "LOAD_CONST" and is_subscript:
                key_by_start[chain_start] = name
            is_in_chain = False
        if operation in ("STORE_GLOBAL", "STORE_ATTR", "STORE_DEREF"):
            assigned_names.add(name)
        if operation == "STORE_GLOBAL":
            for chain in chains:
                chain.written_keys.update([ANY_KEY] if chain.names[0] == name else [])
        if start in chain_by_start and (is_mutating_call or operation in WRITE_OPERATIONS):
            default_key = name if operation == "STORE_ATTR" else ANY_KEY
            chain_by_start[start].written_keys.add(key_by_start.get(start, default_key))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            nested_chains, nested_names = read_names(constant)
            chains, assigned_names = chains + nested_chains, assigned_names | nested_names
    return chains, assigned_names
