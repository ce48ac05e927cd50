"""Marks what must not be copied to another worker of the node. `parties.workers.packing` obeys the mark."""


class StaysBehind:
    """A base class for objects that are never sent to a worker, because they hold all the rows or an owner's input.

    A function may then refer to one by the way, as through `self`. Using it at a worker raises an error.
    """
