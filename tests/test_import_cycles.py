"""The import graph of the source has no cycles. import-linter enforces the layers between packages."""

from graphlib import TopologicalSorter

import grimp


def test_import_graph_is_acyclic():
    """This includes imports inside functions and under `TYPE_CHECKING`."""
    graph = grimp.build_graph("actors", "serve_app", "benchmarks", cache_dir=None)
    imports_by_module = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "actors.protocol.runner" in imports_by_module["actors.engine.core"]
    TopologicalSorter(imports_by_module).prepare()  # raises CycleError, which lists the modules of one cycle


def test_worker_never_imports_engine():
    graph = grimp.build_graph("actors", cache_dir=None)
    assert graph.chain_exists("actors.engine", "actors.worker", as_packages=True)
    assert not graph.find_shortest_chains("actors.worker", "actors.engine")
