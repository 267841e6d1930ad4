"""Work that takes one factor at a time: the residual schedule, decoding, and moving messages in and out."""

from typing import NamedTuple

import numpy as np

from factorgraphs.arrays import Codes, Flags, Floats, Ints
from factorgraphs.engines.propagation.layout import Network
from factorgraphs.engines.propagation.updates import IN_PLACE, Scratch, State, update
from factorgraphs.engines.terms import Terms
from factorgraphs.runtime.kernels import inline, leaf
from factorgraphs.structure.forests import axis_of


class Tournament(NamedTuple):
    """Finds the largest key. Node i holds the winner of nodes 2i and 2i + 1. The leaves are variables."""

    winners: Ints
    keys: Floats


def new_tournament(count: int) -> Tournament:
    return Tournament(np.tile(np.arange(count), 2), np.zeros(count))


@leaf
def follow_residuals(
    network: Network,
    state: State,
    scratch: Scratch,
    terms: Terms,
    homes: Ints,
    queue: Tournament,
    updates: int,
    tolerance: float,
) -> int:
    """Again and again, update the factors of the variable whose messages have changed most since it last had
    its turn, for each of those factors. Returns how many updates that took, which is about `updates` at most.
    """
    count = len(queue.keys)
    for variable in range(count):
        queue.keys[variable] = _urgency(terms, state, variable)
    for node in range(count - 1, 0, -1):
        play_match(queue, node)
    done = 0
    while done < updates and queue.keys[queue.winners[1]] > tolerance:
        chosen = queue.winners[1]
        state.pending[terms.state_start[chosen]] = 0.0
        replay_matches(queue, chosen, 0.0)
        for factor in terms.touching.items[terms.touching.start[chosen] : terms.touching.start[chosen + 1]]:
            if homes[factor, 0] >= 0:
                update(
                    network,
                    state,
                    scratch,
                    network.blocks[homes[factor, 0]],
                    homes[factor, 1],
                    1,
                    -1,
                    IN_PLACE,
                )
                done += 1
                for variable in terms.scopes.items[
                    terms.scopes.start[factor] : terms.scopes.start[factor + 1]
                ]:
                    replay_matches(queue, variable, _urgency(terms, state, variable))
    return done


@inline
def _urgency(terms: Terms, state: State, variable: int) -> float:
    degree = terms.touching.start[variable + 1] - terms.touching.start[variable]
    return state.pending[terms.state_start[variable]] / max(degree, 1)  # type: ignore[no-any-return]


@inline
def play_match(queue: Tournament, node: int) -> None:
    left, right = queue.winners[2 * node], queue.winners[2 * node + 1]
    queue.winners[node] = left if queue.keys[left] >= queue.keys[right] else right


@inline
def replay_matches(queue: Tournament, variable: int, key: float) -> None:
    queue.keys[variable], node = key, (len(queue.keys) + variable) // 2
    while node:
        play_match(queue, node)
        node //= 2


@leaf
def decode(
    network: Network,
    state: State,
    scratch: Scratch,
    terms: Terms,
    homes: Ints,
    order: Ints,
    stale: Flags,
    states: Codes,
) -> None:
    """Give each variable its best state, given those before it. That keeps ties consistent.

    Beliefs and messages are used up. `states` must hold a first guess, which stays where no state is left.
    """
    for variable in order:
        factors = terms.touching.items[terms.touching.start[variable] : terms.touching.start[variable + 1]]
        for factor in factors:
            if stale[factor]:
                block, axis = network.blocks[homes[factor, 0]], axis_of(terms.scopes, factor, variable)
                update(network, state, scratch, block, homes[factor, 1], 1, axis, IN_PLACE)
            stale[factor] = homes[factor, 0] >= 0
        belief = state.beliefs[terms.state_start[variable] : terms.state_start[variable + 1]]
        for k in range(len(belief)):
            states[variable] = k if belief[k] > belief[states[variable]] else states[variable]
        for k in range(len(belief)):
            belief[k] = 0.0 if k == states[variable] else -np.inf
        for factor in factors:  # A message that forbids the state would now make its cavity infinite.
            if stale[factor]:
                _forget(
                    network, state, homes[factor], axis_of(terms.scopes, factor, variable), states[variable]
                )


@inline
def _forget(network: Network, state: State, home: Ints, axis: int, chosen: int) -> None:
    block = network.blocks[home[0]]
    row = network.shapes.row_start[network.shapes.forms[block["form"]]["axes"] + axis] + chosen
    state.messages[block["message"] + row * block["count"] + home[1]] = 0.0


@leaf
def move_messages(
    network: Network, members: Ints, start: Ints, rows: int, inside: Floats, outside: Floats, inward: bool
) -> None:
    """Outside, a factor's messages lie together from its `start`, whatever the layout. Zeros do not come in,
    since they may be due to other evidence.
    """
    for block in network.blocks:
        for row in range(network.shapes.forms[block["form"]]["rows"]):
            for lane in range(block["count"] * rows):
                here = (block["message"] + row * block["count"]) * rows + lane
                there = start[members[block["member"] + lane // rows]] + row
                if inward:
                    inside[here] = outside[there] if outside[there] > -np.inf else 0.0
                else:
                    outside[there] = inside[here]
