"""Tell the tensors that a learner has kept from those that torch keeps for itself."""

import gc
import sys

from torch import Tensor

from ..torch_internals import FakeTensor

# They cache meshes and graphs, and make them again when they need them.
_CACHING = tuple(f"torch.{name}" for name in ("distributed", "fx", "_decomp", "_dynamo", "_functorch", "_inductor"))


def all_tensors() -> list[Tensor]:
    """Not the compiler's fake ones, which have no values."""
    tensors = [each for each in gc.get_objects() if issubclass(type(each), Tensor)]
    return [each for each in tensors if not isinstance(each, FakeTensor)]


def kept_tensors(root: object, known: list[Tensor]) -> list[Tensor]:
    """The further tensors that can be reached from `root` or from a module, but not by way of torch's caches.

    One that only C++ holds is out of anyone's reach. Backward hooks, such as FSDP's, leave those behind.
    """
    new = {id(each): each for each in all_tensors()}
    for each in known:
        new.pop(id(each), None)
    if not new:
        return []
    caches = [module for name, module in [*sys.modules.items()] if name.startswith(_CACHING) and module is not None]
    seen = {id(place) for module in caches for place in (module, vars(module))}
    for module in caches:  # a class has caches too, and other modules import it
        classes = [each for each in vars(module).values() if issubclass(type(each), type)]
        seen.update(id(each) for each in classes if each.__module__ == module.__name__)
    found: list[object] = [root, sys.modules]
    while found:
        fresh = {id(each): each for each in found if id(each) not in seen}
        seen.update(fresh)
        found = [each for each in gc.get_referents(*fresh.values()) if gc.is_tracked(each)]
    return [tensor for address, tensor in new.items() if address in seen]
