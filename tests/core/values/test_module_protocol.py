"""A module's, an optimizer's or a tensor's own pickle methods are obeyed, and a save leaves it unchanged."""

import copy
import copyreg
import io
import pickle
import threading
import types
import warnings
from functools import partial

import gpytorch
import pytest
import torch
from helpers import assert_same, graph_of, pickled, roundtrip, run_code, trusting_roundtrip
from torch import nn

import graphser

X = torch.arange(4.0).reshape(2, 2)


class Locked(nn.Module):
    def __init__(self, width=2):
        super().__init__()
        self.fc = nn.Linear(2, width)
        self.lock = threading.Lock()

    def forward(self, x):
        with self.lock:
            return self.fc(x)

    def __getstate__(self):
        state = super().__getstate__()
        del state["lock"]
        return state

    def __setstate__(self, state):
        super().__setstate__(state)
        self.lock = threading.Lock()


class Careless(Locked):
    """It deletes from the live module."""

    def __init__(self):
        super().__init__()
        self.teacher = nn.Linear(2, 2)
        self.history = [1, 2]

    def __getstate__(self):
        state = self.__dict__
        del state["lock"]
        del state["_modules"]["teacher"]
        state["history"].clear()
        return state


class TiedView(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(2, 2)
        self.transposed = self.fc.weight.t()

    def forward(self, x):
        return self.fc(x) @ self.transposed

    def __setstate__(self, state):
        assert not vars(self), "pickle calls this on a blank instance"
        super().__setstate__(state)
        self.transposed = self.fc.weight.t()


class ByWeights(nn.Module):
    """Its state does not show its members."""

    def __init__(self, width=2):
        super().__init__()
        self.fc = nn.Linear(2, width)
        self.lock = threading.Lock()

    def forward(self, x):
        return self.fc(x)

    def __getstate__(self):
        return self.fc.out_features, self.state_dict()

    def __setstate__(self, state):
        self.__init__(state[0])
        self.load_state_dict(state[1])


class ByCall(Locked):
    def __reduce__(self):
        return type(self), (self.fc.out_features,), self.__getstate__()

    def __setstate__(self, state):
        assert hasattr(self, "lock"), "the constructor has run"
        nn.Module.__setstate__(self, state)


class Around(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner
        self.width = inner.out_features

    def forward(self, x):
        return self.inner(x) * self.width

    def __reduce_ex__(self, protocol):
        return Around, (self.inner,)


class Keyworded(nn.Linear):
    def __new__(cls, *args, gain, **kwargs):
        module = super().__new__(cls)
        vars(module)["made_with"] = gain
        return module

    def __init__(self, *args, gain):
        super().__init__(*args)
        self.gain = gain

    def __getnewargs_ex__(self):
        return (), {"gain": self.gain + 1}

    def __getstate__(self):
        return {key: value for key, value in vars(self).items() if key != "made_with"}


class Registered(Locked):
    def __getstate__(self):
        raise AssertionError("copyreg comes first")


def rebuild_registered(weights):
    module = Registered()
    module.load_state_dict(weights)
    return module


copyreg.pickle(Registered, lambda module: (rebuild_registered, (module.state_dict(),)))


def make_local(weights=None):
    class Local(nn.Linear):
        def __reduce__(self):
            return make_local, (self.state_dict(),)

    module = Local(2, 2)
    if weights:
        module.load_state_dict(weights)
    return module


class Versioned(Locked):
    def __getstate__(self):
        return super().__getstate__() | {"__version__": 2}

    def __setstate__(self, state):
        assert state.pop("__version__") == 2
        super().__setstate__(state)


class WithItems(nn.Linear, dict):
    __hash__ = object.__hash__

    def forward(self, x):
        return super().forward(x) * self["gain"]


def with_items():
    module = WithItems(2, 2)
    module["gain"] = 3
    return module


class Recurrent(nn.GRU):
    def forward(self, x):
        return super().forward(x)[0]

    def __setstate__(self, state):
        super().__setstate__(state)


BUILDERS = {
    "getstate": Locked,
    "edits itself": Careless,
    "setstate only": TiedView,
    "opaque state": ByWeights,
    "reduce with state": ByCall,
    "reduce with a child": lambda: Around(nn.Linear(2, 3)),
    "getnewargs_ex": lambda: Keyworded(2, 2, gain=1),
    "copyreg": Registered,
    "local class": make_local,
    "dunder in the state": Versioned,
    "items": with_items,
    "rnn": lambda: Recurrent(2, 2),
}


def build(name, record=False):
    torch.manual_seed(0)
    if not record:
        return nn.Sequential(BUILDERS[name]())
    with graphser.GraphManager():
        return nn.Sequential(BUILDERS[name]())


def trained(model, optimizer):
    outputs = []
    for _ in range(2):
        optimizer.zero_grad()
        outputs.append(model(X))
        outputs[-1].square().sum().backward()
        optimizer.step()
    return torch.stack(outputs).tolist()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.01)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("record", [False, True])
@pytest.mark.parametrize("name", BUILDERS)
def test_the_loaded_model_trains_as_the_original_does(name, record):
    model = build(name, record)
    loaded = trusting_roundtrip({"optimizer": sgd(model), "model": model})
    rebuilt = graphser.rebuild(model)
    expected = trained(model, sgd(model))
    assert trained(loaded["model"], loaded["optimizer"]) == expected
    assert trained(rebuilt, sgd(rebuilt)) == expected


def test_they_load_in_a_process_that_never_built_them(tmp_path):
    models = {name: build(name) for name in BUILDERS}
    graphser.save(models, tmp_path / "models.gser")
    code = """
        import sys, graphser, test_module_protocol as tests
        models = graphser.load(sys.argv[1], trust=[tests])
        print({name: tests.trained(model, tests.sgd(model)) for name, model in models.items()})
    """
    expected = {name: trained(model, sgd(model)) for name, model in models.items()}
    assert run_code(code, tmp_path / "models.gser").strip() == str(expected)


@pytest.mark.parametrize("name", BUILDERS)
def test_the_options_reach_them(name):
    loaded = trusting_roundtrip(build(name), freeze=True, dtype=torch.float64)
    assert {(each.requires_grad, each.dtype) for each in loaded.parameters()} == {(False, torch.float64)}


def test_what_getstate_leaves_out_is_left_out_of_the_file_and_not_of_the_model():
    model = Careless()
    before = dict(vars(model))
    loaded = trusting_roundtrip(model)
    assert vars(model) == before and list(vars(model)) == list(before)
    assert model.history == [1, 2] and list(model._modules) == ["fc", "teacher"]
    assert loaded.history == [] and list(graph_of(model).nodes) == ["", "fc"]


def double_gradient(gradient):
    return 2 * gradient


class Rehooking(nn.Module):
    """Pickle drops a tensor's hooks, and this class drops its layer's, so it registers both again."""

    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(2, 2)
        self.helper = types.SimpleNamespace(nested={"lock": threading.Lock()})
        self.add_hooks()

    def add_hooks(self):
        self.handle = self.fc.register_forward_hook(double)
        self.fc.weight.register_hook(double_gradient)

    def forward(self, x):
        return self.fc(x)

    def __getstate__(self):
        self.handle.remove()
        self.helper.nested.clear()
        self.eval()
        return vars(self)

    def __setstate__(self, state):
        super().__setstate__(state)
        self.add_hooks()


def test_edits_further_in_are_stored_and_undone_and_no_hook_is_doubled():
    model = Rehooking()
    loaded = trusting_roundtrip(trusting_roundtrip(model))
    assert model.fc.training and "lock" in model.helper.nested
    assert not loaded.fc.training and loaded.helper.nested == {}
    assert trained(loaded, sgd(loaded)) == trained(model, sgd(model))


class Halving(nn.Linear):
    def __getstate__(self):
        return vars(self.half())


class Copying(nn.Linear):
    def __getstate__(self):
        return copy.deepcopy(vars(self))


class Forgetful(nn.Linear):
    def __reduce__(self):
        return Forgetful, (2, 2)


@pytest.mark.parametrize("make", [ByWeights, *(partial(cls, 2, 2) for cls in (Halving, Copying, Forgetful))])
def test_methods_that_lose_what_a_model_computes_with_do_not_lose_it_here(make):
    model = make().double().eval()
    next(model.parameters()).requires_grad_(False)
    loaded = trusting_roundtrip({"model": model, "optimizer": sgd(model)})
    assert not any(layer.training for layer in loaded["model"].modules())
    assert {each.dtype for each in model.parameters()} == {torch.float64}
    assert_same(list(loaded["model"].parameters()), list(model.parameters()))
    assert list(map(id, loaded["optimizer"].param_groups[0]["params"])) == list(
        map(id, loaded["model"].parameters())
    )


class Noting(nn.Linear):
    def __getstate__(self):
        return vars(self) | {"__version__": 2}


class Rebuilding:
    def __reduce__(self):
        return make_mixed, ()


def make_mixed():
    return type("Mixed", (Rebuilding, nn.Identity), {})()


def test_a_version_in_the_state_and_a_class_made_at_run_time_load():
    noting = Noting(2, 2)
    assert_same(trusting_roundtrip(noting), noting)
    assert type(trusting_roundtrip(make_mixed())).__name__ == "Mixed"


def test_new_gets_its_arguments():
    module = Keyworded(2, 2, gain=1)
    assert trusting_roundtrip(module).made_with == pickled(module).made_with == 2


class OwnKernel(gpytorch.kernels.RBFKernel):
    def __getstate__(self):
        return super().__getstate__()


def test_gpytorchs_getstate_does_not_change_the_kernel():
    kernel = OwnKernel()
    kernel.distance_module = marker = "a cache"
    assert_same(trusting_roundtrip(kernel), kernel)
    assert kernel.distance_module is marker


class Unpicklable(nn.Linear):
    def __getstate__(self):
        raise RuntimeError("use state_dict")

    def __setstate__(self, state):
        raise RuntimeError("never called")


class PicklesItself(nn.Linear):
    def __getstate__(self):
        stream = io.BytesIO()
        torch.save(self.state_dict(), stream)
        return stream.getvalue()

    __setstate__ = Unpicklable.__setstate__


class UsesGraphser(nn.Linear):
    def __reduce__(self):
        return load_trusting_this_module, (graphser.dumps(self),)


def load_trusting_this_module(data):
    return graphser.loads(data, trust=[__name__])


@pytest.mark.parametrize("cls", [Unpicklable, PicklesItself, UsesGraphser])
def test_a_module_whose_methods_cannot_be_used_goes_by_its_attributes(cls):
    model = cls(2, 2)
    assert_same(roundtrip(model, trust=[cls]), model)


def test_a_module_can_still_pickle_itself_with_graphser():
    model = UsesGraphser(2, 2)
    assert_same(pickle.loads(pickle.dumps(model)), model)


def test_a_function_that_rebuilds_a_module_is_audited():
    with pytest.raises(graphser.UntrustedError) as caught:
        roundtrip(Registered(), trust=[Registered])
    assert caught.value.names == ["test_module_protocol.rebuild_registered"]


def test_a_node_of_format_one_is_not_passed_to_setstate():
    graph = graph_of(TiedView())
    graph.nodes[""].state_kind = "attributes"
    assert graphser.load(graph, trust=[TiedView]).transposed.is_leaf


def test_override_works_where_the_members_show_and_says_why_not_elsewhere():
    changes = {"0": {"width": 5}}
    with warnings.catch_warnings(action="ignore"):
        for name in ("getstate", "reduce with state"):
            assert trusting_roundtrip(build(name, record=True), override=changes)(X).shape == (2, 5)
    with pytest.raises(graphser.RestoreError, match="does not show its members"):
        trusting_roundtrip(build("opaque state", record=True), override=changes)


def test_a_layer_that_an_opaque_state_leaves_out_keeps_its_weights_where_else_it_is_held():
    model = ByWeights()
    model.extra = nn.Linear(2, 2)
    model._register_state_dict_hook(drop_extra)
    loaded = trusting_roundtrip({"model": model, "extra": model.extra})
    assert_same(loaded["extra"], model.extra)


def drop_extra(module, state, prefix, metadata):
    del state["extra.weight"], state["extra.bias"]


class Counting(torch.optim.SGD):
    def __setstate__(self, state):
        super().__setstate__(state)
        self.restored = getattr(self, "restored", 0) + 1
        self.register_step_post_hook(count_step)


def count_step(optimizer, args, kwargs):
    optimizer.steps = getattr(optimizer, "steps", 0) + 1


def test_an_optimizer_gets_its_setstate_and_keeps_the_attributes_that_torch_would_drop():
    optimizer = Counting(nn.Linear(2, 2).parameters(), lr=0.1)
    optimizer.register_step_post_hook(count_step)
    optimizer.note = "kept"
    optimizer.lock = threading.Lock()
    loaded = trusting_roundtrip(optimizer)
    loaded.step()
    assert (loaded.restored, loaded.note, loaded.steps, hasattr(loaded, "lock")) == (1, "kept", 1, False)


# Tables.


@pytest.mark.parametrize("table", ["_parameters", "_buffers", "_modules", "_forward_hooks"])
def test_an_alias_of_a_table_stays_one(table):
    layer = nn.BatchNorm1d(2)
    layer.child = nn.ReLU()
    loaded = roundtrip({"alias": getattr(layer, table), "layer": layer})
    assert loaded["alias"] is getattr(loaded["layer"], table)
    assert_same(loaded["layer"], layer)


def double(module, args, output):
    return 2 * output


def test_an_alias_of_a_table_with_hooks_is_renumbered_with_its_handle():
    layer = nn.Identity()
    handle = layer.register_forward_hook(double)
    loaded = trusting_roundtrip({"alias": layer._forward_hooks, "layer": layer, "handle": handle})
    assert torch.equal(loaded["layer"](X), 2 * X)
    loaded["handle"].remove()
    assert not loaded["alias"] and torch.equal(loaded["layer"](X), X)


def test_a_dict_of_the_users_keeps_its_keys_and_no_later_hook_gets_one():
    layer = nn.Identity()
    key = torch.utils.hooks.RemovableHandle.next_id + 5
    layer.layer_hooks = type(layer._forward_hooks)({1: torch.relu, key: torch.tanh})
    loaded = roundtrip(layer)
    assert loaded.layer_hooks == layer.layer_hooks
    assert loaded.register_forward_hook(double).id > key


# Tensors.


class Slotted(nn.Parameter):
    __slots__ = ("gain",)


class Stateful(torch.Tensor):
    def __getstate__(self):
        return [self.unit]

    def __setstate__(self, state):
        self.unit = state[0].upper()


class Reduced(torch.Tensor):
    def __reduce_ex__(self, protocol):
        return make_reduced, (self.tolist(), self.unit)


def make_reduced(values, unit):
    tensor = torch.tensor(values).as_subclass(Reduced)
    tensor.unit = unit.upper()
    return tensor


class Extended(torch.Tensor):
    def __reduce_ex__(self, protocol):
        builder, (*args, state) = super().__reduce_ex__(protocol)
        return builder, (*args, {"unit": state["unit"].upper()})


class Wrapper(torch.Tensor):
    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return Wrapper(operator(args[0].inner, *args[1:], **kwargs or {}))


def test_the_slots_of_a_parameter():
    layer = nn.Linear(2, 2)
    layer.weight = Slotted(X.clone())
    layer.weight.gain = 3
    assert_same(trusting_roundtrip(layer), layer)


@pytest.mark.parametrize("cls", [Stateful, Reduced, Extended])
def test_a_tensors_own_methods(cls):
    tensor = X.clone().as_subclass(cls)
    tensor.unit = "m"
    loaded = trusting_roundtrip([tensor])[0]
    assert (type(loaded), loaded.unit, loaded.tolist()) == (cls, pickled(tensor).unit, X.tolist())
    assert (tensor.unit, loaded.unit) == ("m", "M")
    assert trusting_roundtrip([tensor], dtype="float64")[0].dtype == torch.float64


def test_a_wrapper_around_other_tensors():
    loaded = trusting_roundtrip([Wrapper(X)])[0]
    assert type(loaded) is Wrapper and loaded.shape == X.shape and torch.equal(loaded.inner, X)
    halved = trusting_roundtrip([Wrapper(X)], dtype="float16")[0]
    assert halved.dtype == halved.inner.dtype == torch.float16


# Views.


def test_diff_sees_into_wrappers_and_nested_tensors():
    def saved(values):
        return graph_of([Wrapper(values), torch.nested.nested_tensor([values], layout=torch.jagged)])

    assert not graphser.diff(saved(X), saved(X))
    assert [change.count for change in graphser.diff(saved(X), saved(X + 1)).tensors.values()] == [4, 4]


def test_diff_sees_into_an_opaque_state():
    assert "fc.weight" in graphser.diff(ByWeights(), ByWeights()).tensors
    assert graphser.diff(Around(nn.Linear(2, 2)), Around(nn.Linear(2, 2)))


def test_a_script_for_a_live_model_goes_by_its_attributes():
    namespace = {}
    exec(graphser.to_python(Forgetful(2, 2)), namespace)
    assert namespace["model"](X).shape == (2, 2)


def test_a_script_is_not_written_from_what_getstate_left():
    with pytest.raises(graphser.GraphserError, match="load the file first"):
        graphser.to_python(graph_of(Locked()))


def test_a_manager_has_the_layers_of_an_opaque_module():
    with graphser.GraphManager() as manager:
        model = ByWeights()
    assert manager["fc"] is model.fc
