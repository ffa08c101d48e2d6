"""Named tuples that compiled code passes by address.

Numba passes a tuple of arrays as a hundred or more separate values, and generates the code that
packs and unpacks them for every call. That would be most of the work of compiling a search.
"""

from typing import Any, TypeVar

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import lower_getattr_generic
from numba.core.typing.templates import AttributeTemplate
from numba.extending import NativeValue, infer_getattr, models, register_model, typeof_impl, unbox
from xxhash import xxh3_64_hexdigest

Struct = TypeVar("Struct", bound=type)


class StructType(types.Type):
    """The address of a named tuple's fields, which stay as they are while a kernel runs."""

    def __init__(self, fields: Any) -> None:
        self.fields, self.instance_class = fields, fields.instance_class
        digest = xxh3_64_hexdigest(fields.name.encode())
        super().__init__(f"{self.instance_class.__name__}_{digest}")


def struct(named_tuple: Struct) -> Struct:
    """Have kernels take this class of named tuples by address. They can only read its fields."""

    @typeof_impl.register(named_tuple)
    def find_type(value: Any, context: Any) -> StructType:
        members = [typeof_impl(member, context) for member in value]
        return StructType(types.NamedTuple(members, named_tuple))

    return named_tuple


@register_model(StructType)
class _StructModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: StructType) -> None:
        super().__init__(manager, kind, cgutils.voidptr_t)


@unbox(StructType)
def _unbox_struct(kind: StructType, value: Any, context: Any) -> NativeValue:
    fields = context.unbox(kind.fields, value)
    address = cgutils.alloca_once_value(context.builder, fields.value)
    address = context.builder.bitcast(address, cgutils.voidptr_t)
    return NativeValue(address, fields.is_error, fields.cleanup)


@infer_getattr
class _FieldTypes(AttributeTemplate):
    key = StructType

    def generic_resolve(self, kind: StructType, name: str) -> Any:  # type: ignore[override]
        return dict(zip(kind.fields.fields, kind.fields.types, strict=True)).get(name)


@lower_getattr_generic(StructType)
def _read_field(context: Any, builder: Any, kind: StructType, address: Any, name: str) -> Any:
    fields = builder.bitcast(address, context.get_value_type(kind.fields).as_pointer())
    field = builder.load(cgutils.gep_inbounds(builder, fields, 0, kind.fields.fields.index(name)))
    # Marked as constant memory, a field need not be read again after each store to an array.
    module, offset, is_constant = builder.module, ir.IntType(64)(0), ir.IntType(64)(1)
    tag = module.add_metadata(["field", module.add_metadata(["pdd_stream"]), offset])
    field.set_metadata("tbaa", module.add_metadata([tag, tag, offset, is_constant]))
    return field
