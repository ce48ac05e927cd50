"""The owners of a plan, for tests that run a part of the program with inputs of their own."""

from parties.learning.inputs import Inputs
from parties.learning.local.site import Site
from parties.learning.owners import Owners
from parties.tensor.context import SESSION


def owners_with(plan, **inputs):
    """The owners as this node sees them, if the first has these inputs and the others have none."""
    session = SESSION.get()
    name = session.topology.nodes[session.rank]
    own = Inputs(**inputs) if name == plan.parties[0] else Inputs()
    return Owners(plan, Site(name, plan, own) if name in plan.parties else None)
