"""Tests that an error of a sharded job gets its own case only if the log shows that case, and not a similar one."""

from pathlib import Path

import pytest

from ddprepro.catalog.selection import all_catalog_items
from ddprepro.diagnose import diagnose_text

pytestmark = pytest.mark.quick

CATALOG = all_catalog_items()
MIXED = "got mixed torch.Tensor and DTensor, need to convert all torch.Tensor to DTensor before calling distributed ops"
FREED = "setStorage: sizes [8, 8], strides [8, 1], storage offset 0 ... are out of bounds for storage of size 0"
VIEW_WARNING = "UserWarning: FSDP2-wrapped module (FSDPProjector) returned a view tensor. An in-place op on this view\n"
BACKWARD = ("/env/torch/autograd/graph.py", "_engine_run_backward", "return Variable._execution_engine.run_backward(")
LINEAR = ("/env/torch/nn/modules/linear.py", "forward", "return F.linear(input, self.weight, self.bias)")
GENERATE = ("model.py", "generate", "logits = self.head(hidden)")
SPLIT_HEADS = ("model.py", "forward", "query = query.view(batch, length, self.num_heads, self.head_dim)")
LOOK_ALIKES = Path(__file__).parent / "stored" / "sharded_logs"


def traceback(*frames, error):
    lines = [f'  File "{path}", line 12, in {function}\n    {source}\n' for path, function, source in frames]
    return f"Traceback (most recent call last):\n{''.join(lines)}RuntimeError: {error}\n"


def answer(log):
    return [(match.case.id, match.confidence) for match in diagnose_text(log, CATALOG).matches]


def test_a_case_is_the_only_answer_to_its_example_logs():
    """A known error's list of causes must not be shown along with the case that the log shows."""
    cases = [item for item in CATALOG if {"sharded", "error"} <= set(item.record.tags)]
    assert len(cases) >= 10
    for case in cases:
        for log in case.record.signature.must_match:
            assert [case_id for case_id, _ in answer(log)] == [case.id]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("tp_activation_times_plain_tensor", ["dtensor_mixed"]),
        ("tp_generate_with_plain_layer", ["dtensor_mixed"]),
        ("tp_generate_with_tied_embedding", ["dtensor_mixed"]),
        ("tp_plain_state_dict", ["dtensor_mixed"]),
        ("tp_foreach_optimizer", ["dtensor_mixed"]),
        ("shards_loaded_into_plain_model", ["dtensor_mixed"]),
        ("fsdp_loss_from_stored_tensor", ["fsdp_sharded_parameter"]),
        ("dcp_missing_model_key", ["checkpoint_mismatch"]),
        ("stack_across_meshes", []),
        ("wrong_head_count_without_tp", []),
    ],
)
def test_a_similar_error_with_another_cause_gets_no_case(name, expected):
    """Each log is rank 0's output from a job with two CPU ranks on torch 2.16, with its paths shortened."""
    assert [case_id for case_id, _ in answer((LOOK_ALIKES / f"{name}.txt").read_text())] == expected


def test_a_linear_layer_in_generate_is_blamed_on_fsdp_only_if_the_log_mentions_it():
    log = traceback(GENERATE, LINEAR, error=f"aten.addmm.default {MIXED}")
    assert answer(log) == [("dtensor_mixed", "likely")]
    assert answer(f"FSDPModel(\n{log}") == [("fsdp_method_bypasses_hooks", "likely")]


def test_a_method_that_is_already_registered_is_not_told_to_register():
    registered = ("/env/torch/distributed/fsdp/_fully_shard/_fully_shard.py", "wrapped_method", "out = orig_method()")
    log = traceback(registered, GENERATE, LINEAR, error=f"aten.addmm.default {MIXED}")
    assert answer(log) == [("fsdp_sharded_parameter", "likely")]


def test_freed_storage_is_blamed_on_a_view_only_after_the_warning_which_is_quoted():
    log = traceback(BACKWARD, error=FREED)
    assert answer(log) == [("fsdp_sharded_parameter", "likely")]
    assert answer(VIEW_WARNING) == []
    (match,) = diagnose_text(VIEW_WARNING + log, CATALOG).matches
    assert match.case.id == "fsdp_output_edited_in_place"
    assert "FSDPProjector" in match.evidence[1].text


@pytest.mark.parametrize(("size", "factor"), [(120, 2), (60, 4), (100, None), (480, None), (0, None)])
def test_the_number_of_heads_is_suspected_only_if_the_tensor_is_an_equal_part_of_the_shape(size, factor):
    log = traceback(SPLIT_HEADS, error=f"shape '[3, 5, 4, 4]' is invalid for input of size {size}")
    found = [(match.case.id, match.confidence, match.facts) for match in diagnose_text(log, CATALOG).matches]
    fact = f"The requested shape has {factor} times as many elements as the tensor."
    assert found == ([("tp_head_count", "possible", [fact])] if factor else [])


def test_the_number_of_heads_is_likely_if_the_log_mentions_tensor_parallelism():
    log = traceback(SPLIT_HEADS, error="shape '[3, 5, 4, 4]' is invalid for input of size 120")
    assert answer(f"tp_plan: auto\n{log}") == [("tp_head_count", "likely")]


def test_a_signature_replaces_only_items_that_exist():
    replaced = {name for item in CATALOG if item.record.signature for name in item.record.signature.replaces}
    assert replaced and replaced <= {item.id for item in CATALOG}
