"""Plants a fault that upstream has fixed, beneath the guard, in each Python with this on its path.

As in update-overwrites-its-source, an update that reads its own array goes wrong if the result is
reshaped. It then writes tens, as the real fault does in the tutorial.
"""

import wrapt


def compile_wrongly(compile_module, module, options):
    from jaxlib.mlir import ir

    from safecast.frameworks.jax.ir.builder import Site
    from safecast.frameworks.jax.ir.graph import Graph
    from safecast.frameworks.jax.ir.ops import name_of

    with module.context, ir.Location.unknown():
        faulty = ir.Module.parse(module.operation.get_asm(enable_debug_info=True))
        graph = Graph(faulty)
        for op in graph.overwriting_updates:
            if {name_of(use.owner) for use in op.results[0].uses} & {"broadcast_in_dim", "reshape"}:
                site = Site(graph, op, "planted")
                position = 2 if site.name == "scatter" else 1
                update = site.operands[position]
                site.set_operand(position, update * 0 + 10)
    return compile_module(faulty, options)


@wrapt.when_imported("jax._src.compiler")
def plant(compiler):
    from safecast.frameworks.jax.private import CompileHook

    CompileHook().set(compile_wrongly)
