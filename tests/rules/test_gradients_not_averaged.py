import pytest
from rule_tools import (
    PRELUDE,
    assert_is_the_sample,
    named,
    really,
    recording,
    weights,
)

from ddprepro.probe.protocol import (
    Unreduced,
)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("unreduced", "found"),
    [
        ((Unreduced("never_called", 1), Unreduced("never_called", 2)), ("gradients_not_averaged", "bypass_wrapper")),
        ((Unreduced("no_forward", 1), Unreduced("no_forward", 2)), ("gradients_not_averaged", None)),
        ((Unreduced("no_sync", 1), Unreduced("no_sync", 2)), ("gradients_not_averaged", None)),
        ((Unreduced("no_forward", 1), Unreduced("no_forward", 1)), ("parameters_differ", None)),  # averaged by hand
    ],
)
def test_it_needs_gradients_that_differ(unreduced, found):
    assert named(recording(*weights({"w": [1.0]}, {"w": [2.0]}, unreduced=unreduced))) == [found]


def test_a_real_forward_round_the_wrapper(tmp_path):
    finding = really(tmp_path, PRELUDE.replace("model(inputs)", "model.module(inputs)") + "step(data[rank::2])")
    assert finding.case == "bypass_wrapper"
    assert_is_the_sample(finding)


def test_a_real_step_under_no_sync(tmp_path):
    finding = really(tmp_path, PRELUDE + "step(data[rank::2])\nwith model.no_sync():\n    step(data[rank::2])")
    assert (finding.rule, finding.case, finding.message[-6:]) == ("gradients_not_averaged", None, "step 2")
