"""The C function that stands between the shared entry point and a Fortran procedure's way of being called."""

from __future__ import annotations

from tunewell.backends.fortran.procedure import Dummy, Procedure
from tunewell.backends.native.prototype import VOID, Argument

ADAPTER = "tunewell_adapter"

_TEXT = """
#define TUNEWELL_BOOL _Bool
{include}{structs}
__attribute__((__visibility__("hidden"))) {result} tunewell_procedure({wanted})
    __asm__(TUNEWELL_PREFIX(__USER_LABEL_PREFIX__) "{symbol}");
static {result} {adapter}({given}) {{{descriptors}
    {returning}tunewell_procedure({passed});
}}
"""
_PREFIX = "#define TUNEWELL_QUOTE(text) #text\n#define TUNEWELL_PREFIX(text) TUNEWELL_QUOTE(text)\n"
# An array of assumed shape travels in a descriptor: the standard's under bind(c), else gfortran's own.
_STANDARD = """
    CFI_CDESC_T({rank}) d{at} = {{.base_addr = (void *)a{at},
        .elem_len = sizeof({kind}), .version = CFI_VERSION, .rank = {rank}, .attribute = CFI_attribute_other,
        .type = {code} + (sizeof({kind}) / {parts} << CFI_type_kind_shift)}};
    for (long axis = 0, step = sizeof({kind}); axis < {rank}; step *= shape{at}[axis++])
        d{at}.dim[axis] = (CFI_dim_t){{.lower_bound = 0, .extent = shape{at}[axis], .sm = step}};"""
_OWN = """
    struct {{
        const void *start; long offset, itemsize; int version; signed char rank, type; short attribute;
        long span;
        struct axis{at} {{ long stride, lower, upper; }} axes[{rank}];
    }} d{at} = {{a{at}, 0, sizeof({kind}), 0, {rank}, {code}, 0, sizeof({kind})}};
    for (long axis = 0, step = 1; axis < {rank}; d{at}.offset -= step, step *= shape{at}[axis++])
        d{at}.axes[axis] = (struct axis{at}){{step, 1, shape{at}[axis]}};"""
_TYPE_CODES = {"INTEGER": 1, "LOGICAL": 2, "REAL": 3, "COMPLEX": 4}  # The same in both.


def adapter(procedure: Procedure, arguments: tuple[Argument, ...]) -> str:
    """It takes `arguments`: numbers and structs by value, and each array's address and any assumed shape."""
    given, wanted, passed, descriptors = [], [], [], ""
    for at, (argument, dummy) in enumerate(zip(arguments, procedure.dummies, strict=True)):
        if not argument.is_array:
            given.append(f"{_spelling(dummy.argument)} a{at}")
            wanted.append(_spelling(dummy.argument) if dummy.is_by_value else "void *")
            passed.append(f"a{at}" if dummy.is_by_value else f"&a{at}")
            continue
        given += [f"const void *a{at}", *[f"const long long *shape{at}"] * bool(argument.rank)]
        wanted.append("const void *")
        passed.append(f"a{at} ? &d{at} : 0" if argument.rank else f"a{at}")
        descriptors += _descriptor(dummy, at, procedure.is_bind_c) if argument.rank else ""
    return _PREFIX + _TEXT.format(
        include="#include <ISO_Fortran_binding.h>\n" if procedure.is_bind_c and descriptors else "",
        structs=procedure.structs,
        result=_spelling(procedure.result),
        symbol=procedure.symbol,
        adapter=ADAPTER,
        wanted=", ".join(wanted) or "void",
        given=", ".join(given) or "void",
        descriptors=descriptors,
        returning="" if procedure.result.type == VOID else "return ",
        passed=", ".join(passed),
    )


def _spelling(argument: Argument) -> str:
    return argument.type.spelling if argument.type else argument.alias


def _descriptor(dummy: Dummy, at: int, is_bind_c: bool) -> str:
    return (_STANDARD if is_bind_c else _OWN).format(
        at=at,
        rank=dummy.argument.rank,
        kind=_spelling(dummy.argument),
        code=_TYPE_CODES[dummy.base],
        parts=2 if dummy.base == "COMPLEX" else 1,
    )
