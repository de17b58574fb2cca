"""Where to cut work that grows without end, so that a time loop settles on one kernel.

In `for _ in range(steps): x, y = x + dt * y, y - dt * x`, every turn adds nodes, and something must
start before a kernel would be too large. Cutting wherever the limit is reached would cut at another
place of the loop's body each time, and every place needs a kernel of its own.

So the place of a cut is remembered, by the forms of the operations that led up to it. When the same
forms come again, the work is cut there as soon as one more turn might not fit. A cut stores every
array that the program still holds and that shares in the work. So the next stretch starts from the
same state as the last one, and it is the same kernel.
"""

from __future__ import annotations

from collections import deque

from .nodes import Form, Node

MOST_NODES = 48  # under one root
_HISTORY = 40  # operations that identify a place
_MOST_PLACES = 64
_FEWEST_NODES = 4  # less than this is never worth a cut


class Cutter:
    """Its user appends each node's form to `recent`."""

    def __init__(self) -> None:
        self.recent: deque[Form] = deque(maxlen=_HISTORY)
        self.forms: set[Form] = set()  # the last form of each place
        # For each place, the number of nodes that may pass it without a cut.
        self._places: dict[tuple[Form, ...], int] = {}
        self._stamp = 1
        self._stamped = 0  # how many nodes have the present stamp

    def must_cut(self, node: Node) -> bool:
        """Whether the work under the newest node is to start now. It tightens the node's weight."""
        most = MOST_NODES
        if node.form in self.forms:
            most = min(self._places.get(tuple(self.recent), most), most)
        if node.weight <= most or self.weigh(node, most) <= most:
            return False
        if most == MOST_NODES:
            self._remember(tuple(self.recent))
        return True

    def weigh(self, node: Node, enough: int) -> int:
        """Sets and returns the node's weight. It is an upper bound, and exact if over `enough`.

        Nodes that were counted for an earlier call keep their stamp, and are not visited again.
        """
        self._stamped += _stamp(node, self._stamp)
        if self._stamped > enough:
            self._stamp += 1
            self._stamped = _stamp(node, self._stamp)
        node.weight = min(node.weight, self._stamped)
        return node.weight

    def _remember(self, place: tuple[Form, ...]) -> None:
        if len(self._places) >= _MOST_PLACES:
            self._places.clear()
            self.forms.clear()
        turns = (n for n in range(1, len(place) // 2 + 1) if place[n:] == place[:-n])
        # A turn too long to have repeated in the history is cut every time.
        self._places[place] = max(MOST_NODES - next(turns, MOST_NODES), _FEWEST_NODES)
        self.forms.add(place[-1])


def _stamp(node: Node, stamp: int) -> int:
    """Stamps the node and the unstored ones under it, and returns how many lacked the stamp."""
    count = int(node.stamp != stamp)
    node.stamp = stamp
    for item in node.inputs:
        if type(item) is Node and item.stamp != stamp and item.value is None:
            count += _stamp(item, stamp)
    return count
