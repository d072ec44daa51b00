"""Hetra has no derivatives, so a call that would lose a gradient or make a wrong one is refused."""

import pytest
import torch

import hetra
from hetra import comm, dag

X, GAMMA = torch.arange(256.0).reshape(2, 128), torch.full((128,), 2.0)


@pytest.fixture(scope="module")
def clique():
    with comm.Clique(["cpu"]) as one_rank:
        yield one_rank


def lowered(x):
    with hetra.autocast():
        return hetra.autocast_inputs("lower", x)[0]


def through_graph(x, is_constant):
    graph = dag.Graph()
    value = graph.constant(x, name="x") if is_constant else graph.input(x.shape, name="x")
    with graph.compile(graph.copy(value)) as compiled:
        return compiled() if is_constant else compiled(x)


COMPUTATIONS = {
    "gamma": lambda _, x: hetra.add_rms_norm(X, None, x[0]),
    "residual_in": lambda _, x: hetra.add_rms_norm_quantize(X, x, GAMMA)[1],
    "input of copy": lambda _, x: hetra.copy(x, torch.empty_like(X)),
    "input of dropout": lambda _, x: hetra.dropout(x, 0),
    "input of quantize": lambda _, x: hetra.quantize(x, "fp8_dynamic")[1],
    "experts": lambda _, x: hetra.moe_combine(x[None], torch.ones(1, 2)),
    "cast": lambda _, x: lowered(x),
    "input in place": lambda c, x: c.groups[0].all_reduce(x),
    "input of all_gather": lambda c, x: c.groups[0].all_gather(x, torch.empty_like(X)),
    "input of a clique": lambda c, x: c.all_reduce([x])[0],
    "rms_gamma": lambda c, x: comm.allreduce_fusion(X, c.workspaces[0], 1, rms_gamma=x[0]),
    "x as a graph's input": lambda _, x: through_graph(x, is_constant=False),
    "x as a graph's constant": lambda _, x: through_graph(x, is_constant=True),
}


@pytest.mark.parametrize("case", COMPUTATIONS)
def test_a_result_is_computed_from_a_parameter_only_while_gradients_are_off(clique, case):
    compute, parameter = COMPUTATIONS[case], torch.nn.Parameter(X.clone())
    with pytest.raises(hetra.UnsupportedError, match=f"{case.split()[0]} requires grad"):
        compute(clique, parameter)
    expected = compute(clique, X.clone()).tolist()
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert compute(clique, parameter).tolist() == expected


def test_a_parameter_may_be_initialised_shared_and_sent(clique):
    parameter, group = torch.nn.Parameter(torch.empty(2, 128)), clique.groups[0]
    assert hetra.fill(parameter, 1).sum() == 256
    assert group.broadcast(hetra.copy(X, parameter)).equal(X)
    assert hetra.from_dlpack(parameter * 2).tolist() == (X * 2).tolist()
    assert hetra.autocast_inputs("lower", parameter)[0] is parameter
    with comm.Clique(["cpu", "cpu"]) as pair:
        pair.groups[0].send(parameter * 2, 1, stream=hetra.Stream())
        pair.groups[1].receive(parameter, 0)
    assert parameter.equal(X * 2)


def test_a_result_in_autograds_graph_is_not_overwritten():
    hidden = torch.ones(2, requires_grad=True) * 2
    with pytest.raises(hetra.UnsupportedError, match="output requires grad"):
        hetra.fill(hidden, 0)
    assert hidden.tolist() == [2, 2]


def test_a_function_with_its_own_backward_may_call_hetra():
    class Copy(torch.autograd.Function):
        forward = backward = staticmethod(lambda _, x: hetra.copy(x, torch.empty(x.shape)))

    x = torch.ones(2, requires_grad=True)
    (Copy.apply(x) * 3).sum().backward()
    assert x.grad.tolist() == [3, 3]
