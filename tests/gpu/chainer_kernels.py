"""Holds Chainer's source against the CuPy that is installed. It needs a process of its own."""

import ast
import contextlib
import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from xbackend._core.import_hooks import edited

_INTEGERS = {"I", "P", "Q", "S"}  # the placeholders of Chainer's indices and addresses
_ROOTS = {"xp": "cupy", "cupy": "cupy", "cupyx": "cupyx"}


def import_chainer():
    """Without cuBLAS, whose wheel is huge and which nothing here calls."""
    import cupy

    sys.modules["cupy.cuda.cublas"] = cupy.cuda.cublas = ModuleType("cublas")
    return importlib.import_module("chainer")


def _scope_at(function, line, module):
    """The module's names, and the function's locals that are set from them before `line`."""
    if module.startswith("chainermn"):  # importing it would start MPI
        return {"chainer": importlib.import_module("chainer")}
    scope = dict(vars(importlib.import_module(module)))
    statements = [each for each in ast.walk(function) if isinstance(each, ast.Assign)]
    for statement in sorted(statements, key=lambda each: each.lineno):
        is_text = isinstance(statement.value, ast.Constant | ast.BinOp | ast.Name)
        if statement.lineno < line and is_text:
            with contextlib.suppress(NameError, TypeError):
                exec(ast.unparse(statement), scope)
    return scope


def modules():
    """Yield the name and syntax tree of each module of Chainer and ChainerMN, as it is loaded."""
    root = Path(importlib.util.find_spec("chainer").origin).parents[1]
    for path in sorted([*root.glob("chainer/**/*.py"), *root.glob("chainermn/**/*.py")]):
        name = ".".join(path.relative_to(root).with_suffix("").parts)
        yield name, ast.parse(edited(name, path.read_text()))


def collect():
    """Return {place: CuPy kernel}, and the places whose source is put together at run time."""
    kernels, dynamic = {}, set()
    for name, tree in modules():
        for function in ast.walk(tree):
            for call in ast.walk(function) if isinstance(function, ast.FunctionDef) else ():
                called = ast.unparse(call.func) if isinstance(call, ast.Call) else ""
                if called.endswith(("cuda.elementwise", "cuda.reduce", "cuda.raw")):
                    scope = _scope_at(function, call.lineno, name)
                    try:
                        kernels[f"{name}:{call.lineno}"] = eval(ast.unparse(call), scope)
                    except NameError:
                        dynamic.add(f"{name}:{call.lineno}")
    return {**kernels, **_of_one_dimension()}, dynamic


def _of_one_dimension():
    """Chainer writes its N-dimensional kernels at run time. Speech uses those for N = 1."""
    from chainer.backends import cuda
    from chainer.functions.pooling import average_pooling_nd_kernel as average
    from chainer.functions.pooling import max_pooling_nd_kernel as largest
    from chainer.utils import conv_nd_kernel as convolution

    writers = (
        convolution.Im2colNDKernel,
        convolution.Col2imNDKernel,
        average.AveragePoolingNDKernelForward,
        average.AveragePoolingNDKernelBackward,
        largest.MaxPoolingNDKernelForward,
        largest.MaxPoolingNDKernelBackward,
    )
    return {writer.__name__: cuda.elementwise(*writer.generate(1)) for writer in writers}


def _source(kernel, real):
    """The kernel with `real` as its floating-point type, and arrays for all its arguments."""
    parameters = [*kernel.in_params, *kernel.out_params]
    placeholders = {each.ctype for each in parameters if each.dtype is None}
    integers = placeholders if "_memcpy" in kernel.name else _INTEGERS
    types = "".join(f"typedef {'long long' if t in integers else real} {t};" for t in placeholders)
    rank = 3 if kernel.name == "ctc_label_prob_sum" else 2  # of the arrays that it indexes itself
    signature, elements = ["CIndexer<1> _ind"], ""
    for each in parameters:
        const = "const " if each.is_const else ""
        name = each.name if each.raw else f"_raw_{each.name}"
        signature.append(f"{const}CArray<{each.ctype}, {rank if each.raw else 1}> {name}")
        if not each.raw:
            elements += f"{const}{each.ctype}& {each.name} = {name}[_ind.get()];"
    if hasattr(kernel, "operation"):
        body = kernel.kwargs.get("loop_prep", "")
        body += f"CUPY_FOR(i, _ind.size()) {{ _ind.set(i); {elements}\n{kernel.operation}; }}"
    else:
        body = (
            f"typedef {kernel.reduce_type} _type_reduce; auto _in_ind = _ind, _out_ind = _ind;"
            f"ptrdiff_t _i = 0, _j = 0; {elements}"
            f"_type_reduce a = _type_reduce({kernel.identity}),"
            f"b = static_cast<_type_reduce>({kernel.map_expr}); a = ({kernel.reduce_expr});"
            f"({kernel.post_map_expr});"
        )
    return f"{types}\n{kernel.preamble}\n__global__ void run({', '.join(signature)}) {{ {body} }}"


def _programs(kernels, real):
    """Yield source files that hold all the kernels. Most share one, which is quicker."""
    from cupy._core import core

    headers, shared = "".join(f"#include <{name}>\n" for name in core._cupy_header_list), ""
    for index, (place, kernel) in enumerate(kernels.items()):
        start = f'\n#line 1 "{place}"\n'
        if hasattr(kernel, "code"):
            yield start + kernel.code
        elif "#include" in kernel.preamble:
            yield headers + start + _source(kernel, real)
        else:
            shared += f"namespace kernel{index} {{{start}{_source(kernel, real)}\n}}"
    yield headers + shared


def compile_errors(kernels, real):
    from cupy._core import core
    from cupy.cuda import compiler, nvrtc

    options = core.assemble_cupy_compiler_options(())
    # What CuPy 13, and 14.3 on, add later.
    options += getattr(compiler, "_get_extra_include_dir_opts", tuple)()
    for step in ("add_cupy_include_dirs", "add_runtime_include_dirs"):
        options = getattr(core, step, tuple)(options)
    options += ("--device-as-default-execution-space", "-arch=compute_80", "-w")
    errors = []
    for text in _programs(kernels, real):
        program = nvrtc.createProgram(text, "chainer.cu", [], [])
        try:
            nvrtc.compileProgram(program, options)
        except nvrtc.NVRTCError:
            errors += [
                line for line in nvrtc.getProgramLog(program).splitlines() if "error" in line
            ]
    return errors


def missing_names():
    """Each `cupy.a.b`, `cupyx.a` and `xp.a` in Chainer's source that this CuPy lacks."""
    missing = set()
    for _, tree in modules():
        for node in ast.walk(tree):
            owner = ast.unparse(node.value).split(".") if isinstance(node, ast.Attribute) else []
            start = next((i for i, name in enumerate(owner) if name in _ROOTS), None)
            if start is not None:
                found = importlib.import_module(_ROOTS[owner[start]])
                for name in owner[start + 1 :]:
                    found = getattr(found, name, None)
                if isinstance(found, ModuleType) and not hasattr(found, node.attr):
                    missing.add(f"{found.__name__}.{node.attr}")
    return missing
