"""The sweep catches planted faults."""

from dataclasses import replace

import pytest
import torch

import arcweld
from arcweld._library import binding
from harness.accuracy import assert_accurate_among_neighbours
from harness.calls import Call
from harness.guards import GUARD_BYTES, run_guarded
from harness.layouts import LAYOUTS
from harness.ops import OPS
from harness.ops.dense import linear_call
from harness.ops.head import head_call
from harness.ops.pointwise import writing_call


def write_at(tensor, offset):
    tensor.as_strided((), (), tensor.storage_offset() + offset).zero_()


def plant(monkeypatch, fault):
    """Follows each C++ call that has a workspace with `fault(workspace, *tensors)`."""

    bind = binding.bind

    def bind_faulty(function, names):
        def call(workspace, *arguments):
            answer = bind(function, names)(workspace, *arguments)
            if workspace is not None:
                fault(workspace, *(each.data for each in arguments if isinstance(each, torch.Tensor)))
            return answer

        return call

    monkeypatch.setattr(binding, "bind", bind_faulty)
    monkeypatch.setattr(binding, "_native_function", binding.NativeFunction)  # The cached ones are bound already.


@pytest.mark.parametrize(
    ("fault", "culprit"),
    [
        (lambda workspace, *_: write_at(workspace, len(workspace)), "the new torch.uint8"),
        (lambda workspace, *_: write_at(workspace, -1), "the new torch.uint8"),
        (lambda *tensors: write_at(tensors[-1], tensors[-1].numel()), "the new torch.(float32|bfloat16)"),
        (lambda _, hidden, *others: write_at(hidden, hidden.numel()), "hidden"),
        (lambda _, hidden, *others: write_at(hidden, 5), "hidden"),
    ],
    ids=["after the workspace", "before the workspace", "after an output", "after an input", "in an input"],
)
def test_a_stray_write_is_caught(device, monkeypatch, fault, culprit):
    plant(monkeypatch, fault)
    with pytest.raises(AssertionError, match=f"{culprit}.* has stray writes"):
        run_guarded(head_call("cpu"), device)


def test_a_write_between_an_outputs_elements_is_caught(device):
    def fill_a_gap_too(out, value):
        write_at(out, 1)
        return arcweld.fill_(out, value)

    call = writing_call("fill_", ("out",), "cpu", value=1.0).map(LAYOUTS["every other element"])
    run_guarded(call, device)
    with pytest.raises(AssertionError, match="out has stray writes, from byte 2 to 3"):
        run_guarded(replace(call, function=fill_a_gap_too), device)


class CallThatExpectsGuards(Call):
    def run(self):
        results = super().run()
        assert all(result.storage_offset() * result.itemsize == GUARD_BYTES for result in results.values())
        return results


@pytest.mark.parametrize("op", [op for op in OPS if not op.is_composed], ids=lambda op: op.name)
def test_every_output_and_gradient_lies_between_guards(op):
    run_guarded(CallThatExpectsGuards(**vars(op.make("cpu", torch.float32))), torch.device("cpu"))


def test_three_times_the_plain_error_is_caught():
    call = head_call("cpu")
    results, truth = call.run(call.reference), call.truth()
    assert_accurate_among_neighbours(call, results)
    results["hidden"] = truth["hidden"].lerp(results["hidden"].double(), 3).bfloat16()
    with pytest.raises(AssertionError, match="hidden has a relative error"):
        assert_accurate_among_neighbours(call, results)


def test_a_few_wrong_elements_in_a_large_result_are_located():
    call = linear_call("cpu", rows=(400,), depth=8, width=900)
    results = call.run(call.reference)
    results["output"][128:130, 256] += 1
    assert_accurate_among_neighbours(call, results)
    with pytest.raises(AssertionError, match=r"output .* 2 wrong and 0 NaN at \[128-129 of 400\] x \[256 of 900\]"):
        assert_accurate_among_neighbours(call, results, each_element=True)
