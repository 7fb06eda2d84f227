"""Plants two faults beneath the guard, in each Python with this on its path.

As in update-overwrites-its-source, which upstream has fixed, an update that reads its own array
goes wrong if the result is reshaped. It then writes tens, as the real fault does in the tutorial.
And the simplifier takes `abs(x) > -1` for true even of NaN, which no release does.
"""

import wrapt

HOOKS = []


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
        for op in graph.ops if "algsimp" not in str(options.env_option_overrides) else ():
            if name_of(op) == "compare" and graph.constant(op.operands[1]) == -1:
                site, source = Site(graph, op, "planted"), graph.producer(op.operands[0])
                if source is not None and name_of(source) == "abs":
                    site.set_operand(0, site.full(graph.type_of(op.operands[0]), 0))
    return compile_module(faulty, options)


@wrapt.when_imported("jax._src.compiler")
def plant(compiler):
    from safecast.frameworks.jax.private import CompileHook

    HOOKS.append(CompileHook())
    HOOKS[0].set(compile_wrongly)
