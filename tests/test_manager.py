import copy
import dataclasses
import gc
import inspect
import io
import pickle
import weakref

import networkx
import pytest
import torch
import zoo
from gpytorch import kernels
from helpers import assert_same, graph_of, roundtrip, run_code
from torch import nn

import graphser
from graphser import NodePointer, ParamPointer


@graphser.register
class Registered(nn.Module):
    def __init__(self, widths, **parts):
        super().__init__()
        self.fc = nn.Linear(widths.pop(), 2)
        self.held = nn.ModuleList(parts.get("layers", {}).values())


class Derived(Registered):
    def __init__(self, width):
        super().__init__([width])


@graphser.register
class Inherits(nn.Linear):
    pass


def calls(graph):
    return {name: (node.origin, node.args, node.kwargs) for name, node in graph.nodes.items()}


def test_the_three_origins():
    assert calls(graph_of(zoo.Remembers(3))) == {"": ("assembled", (), {}), "fc": ("inferred", (3, 3), {})}
    with graphser.GraphManager():
        model = zoo.Remembers(width=3)
    for candidate in (model, copy.deepcopy(model), roundtrip(model, trust="zoo"), graphser.rebuild(model)):
        assert calls(graph_of(candidate)) == {
            "": ("recorded", (), {"width": 3}),
            "fc": ("recorded", (3, 3), {}),
        }


def test_a_composite_kernel_is_all_constructor_calls():
    graph = graph_of(zoo.KERNELS["composite"]())
    assert graph.untrusted == [] and {node.origin for node in graph.nodes.values()} == {"inferred"}
    assert graph.nodes[""].args == (NodePointer("kernels.0"), NodePointer("kernels.1"))
    assert graph.nodes["kernels.1"].args == (NodePointer("kernels.1.base_kernel"),)


def test_register_records_the_arguments_as_they_were_given():
    layer = nn.Linear(2, 2)
    node = graph_of(Registered([1, 3], layers={"a": layer}, tied=[layer.bias])).nodes[""]
    assert node.args == ([1, 3],)
    assert node.kwargs == {"layers": {"a": NodePointer("held.0")}, "tied": [ParamPointer("held.0", "bias")]}
    assert calls(graph_of(Derived(4)))[""] == ("recorded", (4,), {})
    assert calls(graph_of(Inherits(1, 2)))[""] == ("recorded", (1, 2), {})
    assert list(inspect.signature(Registered).parameters) == ["widths", "parts"]


def test_an_argument_that_cannot_be_stored_falls_to_the_next_origin():
    with graphser.GraphManager():
        model = Registered([3], template=nn.Linear(9, 9), log=io.TextIOWrapper(io.BytesIO()))
        model.more = nn.ModuleList(nn.ReLU() for _ in range(1))
    origins = {name: node.origin for name, node in graph_of(model).nodes.items()}
    assert origins == {
        "": "assembled",
        "fc": "recorded",
        "held": "inferred",
        "more": "inferred",
        "more.0": "recorded",
    }
    assert_same(roundtrip(model, trust=[Registered]), model)
    assert_same(pickle.loads(pickle.dumps(model)), copy.deepcopy(model))


def test_a_template_is_stored_without_its_values():
    with graphser.GraphManager():
        template = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        model = zoo.nudge(nn.TransformerEncoder(template, 2))
    graph = graph_of(model)
    assert graph.nodes[""].args == (NodePointer("#args.0"), 2)
    assert {block.key for block in graph.blocks} == set(model.state_dict())


def test_recording_is_undone_and_keeps_nothing_alive():
    before = [dict(vars(cls)) for cls in (nn.Module, nn.Linear, zoo.Block)]
    with pytest.raises(ZeroDivisionError), graphser.GraphManager(), graphser.GraphManager():
        model = weakref.ref(zoo.Variational(zoo.X[:3]))
        raise ZeroDivisionError
    assert [dict(vars(cls)) for cls in (nn.Module, nn.Linear, zoo.Block)] == before
    assert graph_of(nn.Linear(1, 1)).nodes[""].origin == "inferred"
    gc.collect()
    assert model() is None


def test_importing_patches_nothing_and_inspecting_needs_no_torch(tmp_path):
    graphser.save(zoo.trained_resnet(), tmp_path / "m.gser")
    code = """
        import sys, graphser
        print(graphser.inspect(sys.argv[1]).untrusted, "torch" in sys.modules, "zoo" in sys.modules)
        from torch import nn
        before = dict(vars(nn.Module))
        graphser.GraphManager, graphser.dumps(nn.ReLU())
        print(dict(vars(nn.Module)) == before)
    """
    assert run_code(code, tmp_path / "m.gser") == "['zoo.Block', 'zoo.ResNet'] False False\nTrue\n"


def test_classes_defined_inside_the_block():
    with graphser.GraphManager() as manager:

        @dataclasses.dataclass(eq=False)
        class Local(nn.Module):
            width: int

            def __post_init__(self):
                super().__init__()

        class Plain(nn.Module):
            def __init__(self, width):
                super().__init__()

        assert Local(3).width == 3
        Plain(4), nn.ReLU()
    assert manager.node_descriptors["plain"].args == (4,)


def test_nodes_sources_and_sinks():
    with graphser.GraphManager("demo") as manager:
        first = nn.Linear(2, 2)
        model = nn.Sequential(first, nn.Sequential(nn.ReLU()))
    assert manager.nodes == dict(model.named_modules()) and manager.node_count == 4
    assert manager["0"] is manager[1] is first and manager[-1] is model[1][0]
    assert (manager.sources, manager.sinks) == ([first, model[1][0]], [model])
    assert manager.node_descriptors[""].args == (NodePointer("0"), NodePointer("1"))
    with pytest.raises(KeyError, match="no node"):
        manager["9"]
    manager.reset()
    assert manager.node_count == 0


def test_leftovers_are_not_outermost():
    with graphser.GraphManager() as manager:
        kernel = kernels.RBFKernel() + kernels.LinearKernel() + kernels.PeriodicKernel()
    assert manager.sinks == [kernel]
    with graphser.GraphManager() as manager:
        model, _ = zoo.resnet_edited_after_construction()
    assert manager.sinks == [model]


def test_serialise_takes_a_snapshot_and_restore_refills():
    with graphser.GraphManager() as manager:
        models = zoo.ResNet([2], 2), zoo.ResNet([3], 2)
    manager.register_node(nn.Linear(1, 1, bias=False), "extra", (1, 1), {"bias": False})
    graph, expected = manager.serialise(), copy.deepcopy(models[1])
    zoo.nudge(models[1])
    other = graphser.GraphManager()
    root = other.restore(graph, trust=["zoo"], freeze="resnet")
    assert list(root) == ["resnet", "resnet_1", "extra"] and other.sinks == list(root.values())
    assert other["resnet_1.fc"] is root["resnet_1"].fc and not root["resnet"].fc.bias.requires_grad
    assert other.node_descriptors["extra"].origin == "recorded"
    assert_same(root["resnet_1"], expected)


def test_a_graph_reads_values_on_demand_and_saves_again(tmp_path):
    model, _ = zoo.tied_weights_and_shared_module()
    graphser.save(model, tmp_path / "a.gser", metadata={"epoch": 3})
    graph = graphser.inspect(tmp_path / "a.gser")
    assert graph.metadata == {"epoch": 3}
    assert torch.equal(graph.param_values()["4"]["weight"], model[0].weight)
    assert set(graph.to_networkx().edges) == {("0", ""), ("1", ""), ("2", ""), ("4", ""), ("0", "4")}
    assert networkx.is_directed_acyclic_graph(graph.to_networkx())
    assert_same(graphser.load(graph), model)
    graphser.save(graph, tmp_path / "b.gser")
    assert (tmp_path / "b.gser").read_bytes() == (tmp_path / "a.gser").read_bytes()


def test_constructors_run_once_at_load_and_never_at_save(monkeypatch):
    with graphser.GraphManager():
        model = zoo.ResNet([2, 3], 2)
    built, init = [], zoo.Block.__init__
    monkeypatch.setattr(zoo.Block, "__init__", lambda self, *args: built.append(args) or init(self, *args))
    data = graphser.dumps(model)
    assert built == []
    with graphser.GraphManager() as manager:
        graphser.loads(data, trust="zoo")
    assert built == [(3, 2, 2), (2, 3, 2)] and manager.node_count == 0


def test_registered_names_are_kept():
    manager, layer = graphser.GraphManager(), nn.Linear(2, 3)
    manager.register_node(layer, "fc", (2, 3))
    assert manager.nodes == {"fc": layer} and manager.node_descriptors["fc"].args == (2, 3)
    manager.register_node(nn.Sequential(layer, nn.Linear(3, 1)), "net")
    assert list(manager.nodes) == ["net", "fc", "net.1"]
    root = manager.restore(manager.serialise(), freeze="fc")
    assert manager.nodes == {"net": root, "fc": root[0], "net.1": root[1]}
    assert [p.requires_grad for p in root.parameters()] == [False, False, True, True]
    with pytest.raises(graphser.GraphserError, match="Another node is named 'fc'"):
        manager.register_node(nn.ReLU(), "fc")
