"""Running code that knows nothing of meshes on arrays whose types do.

JAX records two things in an array's type, and checks them at each operation: how it is sharded
over explicit mesh axes, and, inside ``shard_map``, over which axes it varies. Both are taken off
the arguments here and put back on the results.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import AxisType, ManualAxisType, NamedSharding, PartitionSpec

Leaves = list[Any]

# The identity, with a result that is typed to vary over the axes ``new`` in place of ``old``.
# Unlike that of ``lax.pcast``, its transpose does not sum over devices.
_retype = Primitive("rvsd_retype")
_retype.def_impl(lambda x, **_: x)
mlir.register_lowering(_retype, lambda context, x, **_: [x])
ad.deflinear2(_retype, lambda y, _, *, old, new: [_retype.bind(y, old=new, new=old)])
batching.defvectorized(_retype)


@_retype.def_abstract_eval
def _retyped(x: Any, *, old: frozenset[Any], new: frozenset[Any]) -> Any:
    sharding = NamedSharding(jax.sharding.get_abstract_mesh(), x.sharding.spec)
    return x.update(sharding=sharding, manual_axis_type=ManualAxisType(varying=new))


def _is_traced(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer)


def _varying(x: Any) -> frozenset[Any]:
    return jax.typeof(x).manual_axis_type.varying if _is_traced(x) else frozenset()


def _on_each_device(function: Callable[[Leaves], Any], leaves: Leaves) -> Any:
    """Hide that the arguments vary. Else a loop that starts from a constant is a type error.

    The function has no collectives, so each device still computes on its own values.
    """
    none: frozenset[Any] = frozenset()
    axes = none.union(*map(_varying, leaves))
    if not axes:
        return function(leaves)

    def hide(x: Array) -> Array:
        # An argument that the devices share gets the sum of their gradients, through this cast.
        x = lax.pcast(x, tuple(axes - _varying(x)), to="varying")
        return _retype.bind(x, old=axes, new=none)

    def show(x: Any) -> Any:
        return _retype.bind(x, old=_varying(x), new=axes) if _is_traced(x) else x

    return jax.tree.map(show, function([hide(x) if _is_traced(x) else x for x in leaves]))


def _mesh_of(x: Any) -> Any:
    """The mesh of an array, if it has explicit axes."""
    if not isinstance(x, Array):
        return None
    mesh = getattr(jax.typeof(x).sharding if _is_traced(x) else x.sharding, "mesh", None)
    return mesh if mesh is not None and mesh.explicit_axes else None


def _automatic(mesh: Any) -> Any:
    types = (AxisType.Auto if x == AxisType.Explicit else x for x in mesh.axis_types)
    return mesh.update(axis_types=tuple(types))


def _with_auto_axes(function: Callable[[Leaves], Any], leaves: Leaves) -> Any:
    """Leave explicit axes to the compiler. No argument moves, and results are replicated.

    ``jax.sharding.auto_axes`` would do, but it takes only arrays, and gathers concrete ones.
    """
    context = jax.sharding.get_abstract_mesh()
    meshes = [mesh for mesh in map(_mesh_of, leaves) if mesh is not None]
    if not meshes and not context.explicit_axes:
        return function(leaves)
    abstract = meshes[0].abstract_mesh if context.empty else context
    traced = any(map(_is_traced, leaves))

    def hide(x: Any) -> Any:
        if (mesh := _mesh_of(x)) is None:
            return x
        if _is_traced(x):
            return jax.sharding.reshard(x, PartitionSpec())
        return jax.device_put(x, NamedSharding(_automatic(mesh), x.sharding.spec))

    def show(x: Any) -> Any:
        if id(x) in given:  # A result may hold its input.
            return given[id(x)]
        if _is_traced(x):
            return jax.sharding.reshard(x, NamedSharding(abstract, PartitionSpec()))
        if isinstance(x, Array) and isinstance(x.sharding, NamedSharding):
            mesh = x.sharding.mesh.update(axis_types=abstract.axis_types)
            return jax.device_put(x, NamedSharding(mesh, PartitionSpec()))
        return x

    inside = _automatic(abstract) if traced or not context.empty else context
    with jax.sharding.use_abstract_mesh(inside):
        hidden = [hide(x) for x in leaves]
        result = function(hidden)
    given = {id(new): old for new, old in zip(hidden, leaves, strict=True) if new is not old}
    return jax.tree.map(show, result)


def on_any_mesh(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """``function(*args, **kwargs)``, wherever the arrays among its arguments lie."""
    leaves, structure = jax.tree.flatten((args, kwargs))
    if jax.sharding.get_abstract_mesh().empty and not any(map(_mesh_of, leaves)):
        return function(*args, **kwargs)

    def call(leaves: Leaves) -> Any:
        args, kwargs = jax.tree.unflatten(structure, leaves)
        return function(*args, **kwargs)

    return _on_each_device(lambda leaves: _with_auto_axes(call, leaves), leaves)
