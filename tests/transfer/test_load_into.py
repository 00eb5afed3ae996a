"""`load_into` fills a built model in place, or says what differs and changes nothing."""

import copy
import io

import gpytorch
import pytest
import safetensors.torch
import torch
import transfer_models as models
import zoo
from helpers import graph_of, run_code
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from transfer_models import assert_same_state

import graphser
from graphser import FormatError, RestoreError

WRITERS = {
    "graphser": graphser.save,
    "torch": lambda model, path: torch.save({"model": model.state_dict(), "epoch": 1}, path),
    "safetensors": safetensors.torch.save_model,
}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("build", [models.classifier, models.tied])
def test_it_fills_in_place(tmp_path, writer, build):
    saved, model = build(), build()
    WRITERS[writer](saved, str(tmp_path / "weights"))
    before = [(id(parameter), parameter.data_ptr()) for parameter in model.parameters()]
    report = graphser.load_into(model, tmp_path / "weights")
    assert_same_state(model.state_dict(), saved.state_dict())
    assert [(id(parameter), parameter.data_ptr()) for parameter in model.parameters()] == before
    assert report.loaded == list(saved.state_dict())
    assert report.missing == report.unexpected == report.mismatched == []


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("build", [models.hooked, models.head_only, models.packed, models.quantized])
def test_hooks_extra_state_and_overrides_take_part(build):
    saved, model = build(), build()
    graphser.load_into(model, graph_of(saved))
    assert_same_state(model.state_dict(), saved.state_dict())


def test_a_tensor_that_only_its_class_can_read():
    saved, model = nn.Module(), nn.Module()
    for each in (saved, model):
        each.register_buffer("pair", TwoTensor(torch.randn(2), torch.randn(2)))
    graphser.load_into(model, graph_of(saved))
    assert torch.equal(model.pair.b, saved.pair.b)
    with pytest.warns(UserWarning, match="'pair' is left out.*TwoTensor"):
        assert graphser.state_dict(graph_of(saved)) == {}


def test_extra_state_of_a_class_that_the_model_has_needs_no_trust():
    model = models.Noted("old")
    graphser.load_into(model, graph_of(models.Noted("new")))
    assert model.note == models.Note("new")
    with pytest.raises(RestoreError, match="_extra_state.*could not store"):
        graphser.load_into(model, graph_of(models.Noted("", "lock")))


def test_strict_changes_nothing_and_lenient_leaves_the_head():
    saved, model = models.classifier(1000), models.classifier(3)
    saved.register_buffer("mean", torch.zeros(7))
    model.register_buffer("scale", torch.ones(5))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RestoreError, match=r"(?s)head.weight.*\(3, 6\).*\(1000, 6\).*strict=False"):
        graphser.load_into(model, graph_of(saved))
    assert_same_state(model.state_dict(), before)

    report = graphser.load_into(model, graph_of(saved), strict=False)
    assert (report.missing, report.unexpected) == (["scale"], ["mean"])
    assert report.mismatched == ["head.weight", "head.bias"]
    assert all(shape in str(report) for shape in ("(5,)", "(7,)", "(3, 6)", "(1000, 6)"))
    assert_same_state(model.encoder.state_dict(), saved.encoder.state_dict())
    assert torch.equal(model.head.weight, before["head.weight"])


def test_prefixes_rename_and_are_suggested():
    saved, model = models.classifier(body="backbone"), models.classifier()
    with pytest.raises(RestoreError, match=r"prefixes=\{'backbone.': 'encoder.'\}, 7 of them"):
        graphser.load_into(model, graph_of(saved))
    with pytest.raises(RestoreError, match=r"no key that the model has.*prefixes=\{'': 'encoder.'\}"):
        graphser.load_into(model, graph_of(saved.backbone), strict=False)
    with pytest.raises(RestoreError, match=r"prefixes=\{'backbone.': ''\}"):
        graphser.load_into(model.encoder, graph_of(saved), strict=False)
    with pytest.raises(RestoreError, match="to two keys"):
        graphser.load_into(model, graph_of(saved), prefixes={"backbone.0.": "head."})
    with pytest.warns(UserWarning, match="no key of the file starts with 'neck.'"):
        graphser.load_into(model, graph_of(saved), prefixes={"": "", "backbone.": "encoder.", "neck.": ""})
    assert_same_state(model.encoder.state_dict(), saved.backbone.state_dict())


def test_only_reads_one_node():
    saved, model = models.classifier(), models.classifier()
    graphser.load_into(model.encoder, graph_of({"model": saved}), only="model.encoder")
    assert_same_state(model.encoder.state_dict(), saved.encoder.state_dict())


@pytest.mark.parametrize("wrapped_in_file", [False, True])
@pytest.mark.parametrize("wrapped_now", [False, True])
def test_wrappers_on_either_side(tmp_path, wrapped_in_file, wrapped_now):
    saved, model = models.classifier(), models.classifier()
    torch.save((nn.DataParallel(saved) if wrapped_in_file else saved).state_dict(), tmp_path / "old.pt")
    graphser.load_into(nn.DataParallel(model) if wrapped_now else model, tmp_path / "old.pt")
    assert_same_state(model.state_dict(), saved.state_dict())


def test_old_weights_without_the_counters_of_batch_norms():
    saved, model = models.classifier(), models.classifier()
    state = {key: value for key, value in saved.state_dict().items() if "num_batches" not in key}
    assert graphser.load_into(model, graph_of(state)).loaded == list(state)


def test_values_that_would_be_lost_are_mismatched():
    untied = models.tied()
    untied[1].weight = nn.Parameter(torch.randn(5, 3))
    with pytest.raises(RestoreError, match="1.weight.*other values than 0.weight"):
        graphser.load_into(models.tied(), graph_of(untied))
    state = nn.BatchNorm1d(2).state_dict() | {"num_batches_tracked": torch.tensor(0.5)}
    assert graphser.load_into(nn.BatchNorm1d(2), graph_of(state), strict=False).mismatched == [
        "num_batches_tracked"
    ]


def test_the_meta_device_on_either_side_is_an_error():
    with pytest.raises(RestoreError, match="to_empty"):
        graphser.load_into(nn.Linear(2, 2, device="meta"), graph_of(nn.Linear(2, 2)))
    with pytest.raises(RestoreError, match="the file has no values"):
        graphser.load_into(nn.Linear(2, 2), graph_of(nn.Linear(2, 2, device="meta")))


def test_the_model_keeps_its_dtype_and_a_lazy_layer_takes_the_shape():
    saved, model = nn.Linear(3, 2).half(), nn.LazyLinear(2)
    weight = model.weight
    graphser.load_into(model, graph_of(saved))
    assert model.weight is weight and torch.equal(weight, saved.weight.float())


def test_a_damaged_file_changes_nothing():
    data, model = bytearray(graphser.dumps(models.classifier())), models.classifier()
    before = copy.deepcopy(model.state_dict())
    data[-1] ^= 1
    with pytest.raises(FormatError, match="checksum"):
        graphser.load_into(model, io.BytesIO(data))
    assert_same_state(model.state_dict(), before)


def test_a_gp_forgets_what_it_had_computed():
    (saved, probe), (model, _) = zoo.exact_gp_after_predicting(), zoo.exact_gp_after_predicting()
    for parameter in saved.train().parameters():
        parameter.data += 0.5
    graphser.load_into(model, graph_of(saved))
    with gpytorch.settings.debug(False):
        torch.testing.assert_close(probe(model), probe(saved.eval()), rtol=0, atol=0)


def test_it_holds_one_tensor_at_a_time(tmp_path):
    for name in ("graphser", "safetensors"):
        WRITERS[name](nn.ParameterList(torch.ones(1 << 20) for _ in range(32)), str(tmp_path / name))
    code = """
        import resource, torch, graphser
        model = torch.nn.ParameterList(torch.full((1 << 20,), 2.0) for _ in range(32))
        fill = graphser.load_into
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        fill(model, "graphser")
        fill(model, "safetensors")
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before, int(model[31].max()))
    """
    kilobytes, value = map(int, run_code(code, cwd=tmp_path).split())
    assert kilobytes < 64 << 10 and value == 1


@pytest.mark.filterwarnings("ignore")  # torch's, about quantizing
def test_packed_weights_of_another_shape_are_mismatched(tmp_path):
    def quantized(width):
        return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, width)))

    graphser.save(quantized(9), tmp_path / "wide.gser")
    with pytest.raises(graphser.RestoreError, match=r"\(9, 4\)"):
        graphser.load_into(quantized(3), tmp_path / "wide.gser")


class History(nn.Module):
    losses = torch.zeros(0)

    def get_extra_state(self):
        return self.losses

    def set_extra_state(self, state):
        self.losses = state


def test_extra_state_may_have_any_shape(tmp_path):
    torch.save({"_extra_state": torch.ones(3)}, tmp_path / "old.pt")
    model = History()
    graphser.load_into(model, tmp_path / "old.pt")
    assert model.losses.tolist() == [1, 1, 1]
