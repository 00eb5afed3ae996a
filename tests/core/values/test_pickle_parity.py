"""What pickle restores, graphser restores: single values, and random graphs of them with pickle as oracle."""

import collections
import copyreg
import dataclasses
import datetime
import enum
import functools
import io
import pickle
import random
import threading
import typing
import zoneinfo

import networkx
import numpy as np
import pytest
import scipy.special
import scipy.stats
import torch
from crafting import Craft
from helpers import assert_same, graph_of, pickled, roundtrip, trusting_roundtrip
from torch import nn

import graphser

T = typing.TypeVar("T")
Pair = collections.namedtuple("Pair", "left right")


class Box(typing.Generic[T]):
    pass


class GenericLayer(nn.Identity, typing.Generic[T]):
    pass


class Slots:
    __slots__ = ("first", "second")


@dataclasses.dataclass(eq=False)
class Record:
    first: object = None


class Smoothed(list):
    def append(self, value):
        super().append((value, "appended"))


class Tagged(dict):
    pass


class Members(set):
    pass


class Packed:
    def __getstate__(self):
        return [vars(self).copy()]

    def __setstate__(self, state):
        vars(self).update(state[0], unpacked=True)


class Keeps:
    def __init__(self, items):
        self.items = items

    def __reduce__(self):
        return Keeps, (self.items,), {key: value for key, value in vars(self).items() if key != "items"}


class Keyworded:
    def __new__(cls, *, size):
        obj = super().__new__(cls)
        obj.size = size
        return obj

    def __getnewargs_ex__(self):
        return (), {"size": self.size}


def set_doubled(obj, state):
    obj.value = 2 * state


class WithSetter:
    def __reduce__(self):
        return WithSetter, (), 3, None, None, set_doubled


class Registered:
    def __init__(self, size):
        self.size = size


copyreg.pickle(Registered, lambda obj: (Registered, (obj.size + 1,)))


class OldStyle:
    def __reduce__(self):
        return super().__reduce__()


class ByPartial:
    def __reduce__(self):
        return functools.partial(Registered, size=4), ()


class Singleton:
    def __reduce__(self):
        return "SINGLETON"


class Open(enum.Enum):
    KNOWN = "known"

    @classmethod
    def _missing_(cls, value):
        member = object.__new__(cls)
        member._name_ = None
        member._value_ = value
        return member


class Layer(nn.Module):
    UNSET = object()

    def __getstate__(self):
        return super().__getstate__() | {"asked": True}

    def __setstate__(self, state):
        super().__setstate__(state | {"restored": True})


SINGLETON = Singleton()
SENTINEL = object()

AS_PICKLE = {
    "list subclass": lambda: Smoothed(range(2500)),
    "getnewargs_ex": lambda: Keyworded(size=2),
    "state setter": WithSetter,
    "copyreg": lambda: Registered(1),
    "object.__reduce__": OldStyle,
    "partial as builder": ByPartial,
    "time zone": lambda: datetime.datetime(2020, 1, 1, tzinfo=zoneinfo.ZoneInfo("UTC")),
    "bare object": object,
    "masked array": lambda: np.ma.array([1, 2], mask=[0, 1]),
    "records with objects": lambda: np.array([(1, "a")], "i4,O"),
    "graph": lambda: networkx.path_graph(3),
}


@pytest.mark.parametrize("name", AS_PICKLE)
def test_the_copy_is_pickles(name):
    value = [AS_PICKLE[name]()]
    assert_same(trusting_roundtrip(value), pickled(value))


EQUAL = [
    typing.Optional[int],  # noqa: UP045
    int | None,
    type(None),
    dict[str, list[torch.Tensor]],
    list["Later"],  # noqa: F821
    typing.Callable[[int, str], None],
    typing.Callable[..., int],
    typing.Tuple[()],  # noqa: UP006
    typing.Literal["a", 1],
    typing.Annotated[int, "text"],
    typing.Any,
    typing.Sequence,
    torch.finfo(torch.bfloat16),
    torch.iinfo(torch.int8),
    torch.__version__,
    NotImplemented,
    np.dtype("i1,f8", align=True),
    np.dtype(("f4", (2,))),
    np.dtype("f4", metadata={"unit": "m"}),
]


@pytest.mark.parametrize("value", EQUAL, ids=repr)
def test_these_need_no_trust(value):
    (loaded,) = roundtrip([value])
    assert (type(loaded), repr(loaded), loaded) == (type(value), repr(value), value)
    assert getattr(loaded, "metadata", None) == getattr(value, "metadata", None)


@pytest.mark.parametrize(
    ("value", "name"),
    [
        (scipy.special.expit, "scipy.special.expit"),
        (scipy.stats.norm, "scipy.stats.norm"),
        (torch.ops.aten.add, "torch.ops.aten.add"),
        (torch.ops.aten.add.Tensor, "torch.ops.aten.add.Tensor"),
        (T, f"{__name__}.T"),
        (SINGLETON, f"{__name__}.SINGLETON"),
        (SENTINEL, f"{__name__}.SENTINEL"),
        (Layer.UNSET, f"{__name__}.Layer.UNSET"),
    ],
)
def test_these_come_back_by_a_name_that_needs_trust(value, name):
    with pytest.raises(graphser.UntrustedError) as caught:
        roundtrip([value])
    assert caught.value.names == [name]
    for trust in (name, name.partition(".")[0]):
        assert roundtrip([value], trust=trust)[0] is value


def test_a_frozen_distribution_draws_on_from_its_own_generator():
    frozen = scipy.stats.gamma(2, scale=3)
    frozen.random_state = np.random.default_rng(1)
    (loaded,) = roundtrip([frozen], trust="scipy")
    assert loaded.rvs(3).tolist() == frozen.rvs(3).tolist()


@pytest.mark.parametrize("value", [datetime.date.fromordinal, dict.fromkeys, Box[int]])
def test_class_methods_and_generic_classes(value):
    assert trusting_roundtrip([value]) == [value]


def test_a_member_that_an_enum_made_up():
    assert trusting_roundtrip([Open("other")])[0].value == "other"


@pytest.mark.parametrize("cls", [collections.OrderedDict, Box, GenericLayer])
def test_an_instance_of_a_generic_class_keeps_its_arguments(cls):
    alias = cls[str, int] if cls is collections.OrderedDict else cls[str]
    assert roundtrip([alias()], trust=[cls])[0].__orig_class__ == alias


def test_a_state_setter_is_audited():
    with pytest.raises(graphser.UntrustedError, match="set_doubled"):
        roundtrip([WithSetter()], trust=[WithSetter])


def test_a_forward_reference_is_refused_and_text_never_reaches_typing(monkeypatch):
    with pytest.raises(graphser.SaveError, match="forward reference 'Later'"):
        graphser.dumps([typing.Optional["Later"]])  # noqa: F821
    monkeypatch.setattr(typing.ForwardRef, "__init__", lambda *args, **kwargs: pytest.fail("compiled"))
    craft = Craft()
    optional = craft.value("typing", "Optional")
    alias = craft.value("subscript", craft.value("typing", "List"), "str")
    for term in [
        craft.value("subscript", optional, ("Text",)),
        craft.value("subscript", craft.value("typing", "Callable"), (craft.value("list", "Text"),), "str"),
        craft.value("union", (alias,), ("Text",)),
    ]:
        with pytest.raises(graphser.FormatError, match="where a type belongs"):
            graphser.loads(craft.file(term))


def test_an_annotation_does_not_hand_out_a_class_that_needs_trust():
    craft = Craft()
    for term in [
        craft.value("union", "str", "str"),
        craft.value("subscript", craft.value("typing", "Union"), "type"),
        craft.value("subscript", craft.value("typing", "Annotated"), "str", (1,)),
    ]:
        with pytest.raises(graphser.FormatError, match="no saved value has"):
            graphser.loads(craft.file(term))


# What a save refuses, since no load would take it.


class HoldsPickle:
    def __init__(self, dump):
        self.dump = dump

    def __getstate__(self):
        return {"blob": self.dump({"weights": torch.ones(2)})}

    def __setstate__(self, state):
        raise AssertionError("it would unpickle here")


def saved_by_torch(value):
    stream = io.BytesIO()
    torch.save(value, stream)
    return stream


@pytest.mark.parametrize("dump", [pickle.dumps, functools.partial(pickle.dumps, protocol=0), saved_by_torch])
def test_state_that_holds_a_pickle_is_refused(dump):
    with pytest.raises(graphser.SaveError, match="holds a pickle") as caught:
        graphser.dumps({"helper": HoldsPickle(dump)})
    assert "skip=" not in str(caught.value)


def test_a_pickle_that_is_merely_held_as_data_is_stored():
    data = pickle.dumps(Record())
    keeps, stream = trusting_roundtrip([Keeps([data]), io.BytesIO(data)])
    assert keeps.items == [data] and stream.getvalue() == data


@pytest.mark.parametrize("function", [torch.load, pickle.loads, eval])
def test_a_name_that_no_load_accepts_is_refused(function):
    with pytest.raises(graphser.SaveError, match="unpickles or runs text"):
        graphser.dumps({"reader": function})


class ListAsState:
    def __getstate__(self):
        return [1, 2, 3]


def test_a_state_that_nothing_could_set_is_refused():
    with pytest.raises(graphser.SaveError, match="no __setstate__"):
        graphser.dumps([ListAsState()])


def advice(obj):
    with pytest.raises(graphser.SaveError) as caught:
        graphser.dumps(obj)
    _, found, paths = str(caught.value).partition("pass skip=")
    return eval(paths.rstrip(".")) if found else None


def test_the_advice_for_a_dunder_attribute_keeps_the_object():
    saved = {"noise": scipy.stats.multivariate_normal([1, 2])}
    data = graphser.dumps(saved, skip=advice(saved))
    assert graphser.loads(data, trust="scipy")["noise"].pdf([0, 0]) == saved["noise"].pdf([0, 0])


def test_skip_reaches_the_entries_of_any_dict():
    saved = {"plain": {3: threading.Lock(), 4: 4}, "tagged": Tagged(lock=threading.Lock(), size=2)}
    assert advice(saved) == ["plain.3", "tagged.lock"]
    loaded = graphser.loads(graphser.dumps(saved, skip=advice(saved)), trust=[Tagged])
    assert loaded == {"plain": {4: 4}, "tagged": {"size": 2}}


def test_skip_is_not_advised_where_it_would_not_give_a_working_model():
    hooked = nn.Linear(2, 2)
    hooked.register_forward_hook(threading.Lock().acquire)
    scripted = nn.Sequential(torch.jit.script(nn.Linear(2, 2)))
    scripted.lock = threading.Lock()
    in_mid_epoch = {"batches": iter(torch.utils.data.DataLoader(range(4)))}
    beside_weights = {"parts": [nn.Linear(2, 2), threading.Lock()]}
    in_a_queue = {"parts": collections.deque([torch.ones(1), threading.Lock()])}
    function = {"forward": eval("lambda x: x")}
    needed_by_setstate = {"layer": Layer()}
    needed_by_setstate["layer"].lock = threading.Lock()
    saved = hooked, scripted, in_mid_epoch, beside_weights, in_a_queue, function, needed_by_setstate
    assert [advice(each) for each in saved] == [None] * len(saved)


def test_the_advice_does_not_read_a_key_as_a_glob():
    saved = {"*": threading.Lock(), "kept": 1}
    assert graphser.loads(graphser.dumps(saved, skip=advice(saved))) == {"kept": 1}


# Memory.


VIEWS = {
    "read-only": lambda array: np.broadcast_to(array, (2, *array.shape)),
    "reversed": lambda array: array[::-1, ::-2],
    "other dtype": lambda array: array.view("M8[s]"),
    "unaligned": lambda array: array.reshape(-1).view("u1")[1:9].view("i4"),
    "field": lambda array: array.view("i2,i4,i2")["f1"],
}


@pytest.mark.parametrize("name", VIEWS)
def test_views_of_an_array_keep_sharing_its_memory(name):
    array = np.arange(12).reshape(3, 4)
    view = VIEWS[name](array)
    loaded_view, loaded = roundtrip([view, array])
    assert (loaded_view.dtype, loaded_view.flags.writeable) == (view.dtype, view.flags.writeable)
    for each in (array, loaded):
        each += 0x0101010101010101
    assert loaded_view.tobytes() == view.tobytes()


def test_a_storage_keeps_sharing_its_memory():
    tensor = torch.ones(3)
    loaded, storage = roundtrip([tensor, tensor.untyped_storage()])
    assert loaded.data_ptr() == storage.data_ptr() and storage.nbytes() == 12


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_tensors(layout):
    nested = torch.nested.nested_tensor([torch.randn(2, 3), torch.randn(1, 3)], layout=layout)
    saved = {"parameter": nn.Parameter(nested.clone()), "one": nested, "other": nested * 2}
    loaded = roundtrip(saved)
    assert graph_of(saved).untrusted == [] and isinstance(loaded["parameter"], nn.Parameter)
    for key, tensor in saved.items():
        assert (loaded[key].layout, loaded[key].requires_grad) == (layout, tensor.requires_grad)
        assert torch.equal(loaded[key].to_padded_tensor(0.0), tensor.to_padded_tensor(0.0))
    assert torch.equal(
        (loaded["one"] + loaded["other"]).to_padded_tensor(0.0), (nested * 3).to_padded_tensor(0.0)
    )


def test_a_nested_tensor_that_reaches_outside_its_values_is_refused():
    offsets = torch.tensor([0, 2, 3])
    jagged = torch.nested.nested_tensor_from_jagged(torch.ones(3, 2), offsets)
    offsets[-1] = 99
    with pytest.raises(graphser.FormatError, match="outside its values"):
        roundtrip([jagged])


# Random graphs.

LEAVES = [
    lambda rng: rng.choice([None, True, 2**70, -0.0, "text", b"bytes", 1j, range(3), ...]),
    lambda rng: torch.full((2,), rng.random()),
    lambda rng: np.full(2, rng.random()),
    lambda rng: rng.choice([torch.relu, Record, Open.KNOWN, SINGLETON, torch.float16]),
    lambda rng: Registered(rng.randrange(9)),
]
# Each is made from earlier values, and cannot be changed afterwards.
FROZEN = [
    lambda a, b: (a, b),
    lambda a, b: Pair(a, b),
    lambda a, b: functools.partial(print, a, end=b),
    lambda a, b: slice(a, b),
]
# Each is made empty, with the way to put a value into it. So these close the circles.
HOLDERS = [
    (list, lambda holder, value: holder.append(value)),
    (collections.deque, lambda holder, value: holder.append(value)),
    (Smoothed, lambda holder, value: holder.append(value)),
    (dict, lambda holder, value: holder.update({len(holder): value})),
    (Tagged, lambda holder, value: holder.update({f"key{len(holder)}": value})),
    (collections.OrderedDict, lambda holder, value: holder.update({len(holder): value})),
    (Slots, lambda holder, value: setattr(holder, "second" if hasattr(holder, "first") else "first", value)),
    (lambda: Keeps([]), lambda holder, value: holder.items.append(value)),
    *[
        (cls, lambda holder, value: setattr(holder, f"member{len(dir(holder))}", value))
        for cls in (Record, Packed, Members, Layer, nn.Identity, lambda: Keeps([]), lambda: Keyworded(size=1))
    ],
]


def random_graph(seed):
    rng = random.Random(seed)
    values = [rng.choice(LEAVES)(rng) for _ in range(3)]
    holders = []
    for _ in range(rng.randrange(3, 12)):
        if rng.random() < 0.3:
            values.append(rng.choice(FROZEN)(rng.choice(values), rng.choice(values)))
        else:
            make, put = rng.choice(HOLDERS)
            values.append(make())
            holders.append((values[-1], put))
    for _ in range(2 * len(holders)):
        holder, put = rng.choice(holders)
        put(holder, rng.choice(values))
    rng.shuffle(values)
    return values


@pytest.mark.parametrize("first_seed", range(0, 600, 100))
def test_random_graphs_come_back_as_from_pickle(first_seed):
    for seed in range(first_seed, first_seed + 100):
        graph = random_graph(seed)
        data = graphser.dumps(graph)
        try:
            assert_same(trusting_roundtrip(graph), pickled(graph))
        except Exception as error:
            error.add_note(f"with the seed {seed}")
            raise
        assert graphser.dumps(graph) == data
