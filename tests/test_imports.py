import graphlib

import grimp


def test_no_modules_import_each_other_even_within_functions():
    graph = grimp.build_graph("coppice", "rollouts", "trainer", "webapp", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 400
