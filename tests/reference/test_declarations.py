"""A kernel accounts for everything that its kinds declare, and for nothing else."""

import pytest

from graphjson._ir import Node, Tensor
from graphjson._ops import KINDS
from graphjson._ops.attention import Sdpa
from graphjson._reference.kernels import KERNELS, kernel, unimplemented

RUNNABLE = [kind for kind in KINDS.values() if KERNELS[kind].compute]


def declared(kind):
    return {*kind.inputs.names, *kind.outputs.names, *kind.model_fields}


def with_everything_set(kind):
    op = kind.model_construct(**dict.fromkeys(kind.model_fields, object()))
    return Node(op, *({name: Tensor() for name in ports.names} for ports in (kind.inputs, kind.outputs)))


@pytest.mark.parametrize("kind", RUNNABLE)
def test_every_port_and_attribute_is_listed(kind):
    assert declared(kind) - KERNELS[kind].handles == set()
    assert list(unimplemented(with_everything_set(kind))) == []


@pytest.mark.parametrize("kind", RUNNABLE)
def test_one_that_is_not_listed_is_refused_by_name(kind, monkeypatch):
    entry, node = KERNELS[kind], with_everything_set(kind)
    for name in declared(kind):
        monkeypatch.setitem(KERNELS, kind, entry._replace(handles=entry.handles - {name}))

        (finding,) = unimplemented(node)

        assert f"cannot run {name}, which it does not implement" in finding.message


def test_a_kind_without_a_kernel_is_always_refused():
    for kind in set(KINDS.values()) - set(RUNNABLE):
        assert any(form.applies(None, None) for form in KERNELS[kind].refusals)


@pytest.mark.parametrize("lists", [{"implements": "Q Blok_mask"}, {"implements": "Q", "ignores": "Blok_mask"}])
def test_a_misspelt_name_is_an_error(lists):
    with pytest.raises(NameError, match="Blok_mask"):
        kernel(Sdpa, **lists)
