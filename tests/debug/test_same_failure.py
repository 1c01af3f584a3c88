"""A reduction must not drift to another bug."""

from graphjson._debug.reduce.probes import Symptom


def test_only_a_failure_of_the_same_kind_repeats_the_first():
    first = Symptom("a mismatch", is_failure=True)

    assert Symptom("a mismatch", is_failure=True, remark="in other rows").repeats(first)
    assert not Symptom("the process died", is_failure=True).repeats(first)
    assert not Symptom("a mismatch").repeats(first)
