"""`Shard`, the type of a split parameter and of everything that is computed from one."""

from .sharding import Sharding as Sharding
from .tensor import Shard as Shard
