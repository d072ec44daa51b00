"""hetra.comm's fused all-reduce, against a reference written with PyTorch."""

import gc
import inspect
import warnings
from collections import Counter

import numpy as np
import pytest
import torch
from package_helpers import held, junk
from package_helpers.fusion import HIDDEN, TOKENS, arguments_for, expected_for, outputs_for
from ranks import Communicator, on_ranks, on_threads

import hetra
from hetra import comm
from hetra._core import Collectives, Messages
from hetra.comm import AllReduceFusionPattern as Pattern
from hetra.comm import Group, allreduce_fusion, create_allreduce_fusion_workspace

RANKS = 3
JUNK = [value for pool in (*junk.plain_junk(), *junk.tensors()) for value in pool]
LIBRARIES = {
    "torch": (torch.bfloat16, lambda tensor: tensor),
    "numpy": (torch.float16, lambda x: (x.view(torch.uint8) if x.itemsize == 1 else x).numpy()),
    "hetra": (torch.float32, hetra.from_dlpack),
}


def on_workspaces(function, size=RANKS):
    def run(group):
        with comm.AllReduceFusionContext(group=group) as workspace:
            return function(workspace)

    return on_ranks(size, run)


def exported(arguments, export):
    return {name: export(x) if torch.is_tensor(x) else x for name, x in arguments.items()}


def assert_same_bytes(found, expected, name=""):
    found, expected = (x.contiguous().flatten().view(torch.uint8) for x in (found, expected))
    assert torch.equal(found, expected), name


def throw_junk(get_function, good):
    """Counts the refusals of each argument."""
    refusals = Counter()
    for name in inspect.signature(get_function()).parameters:
        for value in JUNK:
            try:
                get_function()(**good | {name: value})
            except junk.FROM_THE_EXTENSION:
                refusals[name] += 1
    return refusals


def result_name(pattern):
    return {0: "output", 1: "norm_out", 6: "norm_out", 7: "norm_out"}.get(pattern, "quant_out")


@pytest.fixture
def workspace():
    with create_allreduce_fusion_workspace("trtllm", 1, 0, 4, 8, torch.float16) as workspace:
        yield workspace


# ---- The patterns


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("pattern", Pattern, ids=lambda pattern: pattern.name)
def test_a_pattern_writes_its_outputs_and_no_others(pattern, library):
    dtype, export = LIBRARIES[library]
    calls = [arguments_for(pattern, rank, dtype) for rank in range(RANKS)]
    expected = outputs_for(pattern, dtype) | expected_for(pattern, calls)

    def run(workspace):
        outputs = outputs_for(pattern, dtype)
        given = exported(calls[workspace.rank] | outputs, export)
        result = allreduce_fusion(workspace=workspace, pattern=pattern, **given)
        assert result is given[result_name(pattern)]
        return outputs

    for outputs in on_workspaces(run):
        for name, output in outputs.items():
            assert_same_bytes(output, expected[name], name)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("pattern", Pattern, ids=lambda pattern: pattern.name)
def test_an_omitted_output_comes_from_the_inputs_library(pattern, library, workspace):
    dtype, export = LIBRARIES[library]
    call = arguments_for(pattern, 0, dtype)
    given = exported(call, export)
    result = allreduce_fusion(workspace=workspace, pattern=pattern, **given)
    numpy_lacks_it = library == "numpy" and result_name(pattern) == "quant_out"
    assert type(result) is type(given["input"]) or (numpy_lacks_it and type(result) is hetra.Tensor)
    expected = expected_for(pattern, [call])[result_name(pattern)]
    assert tuple(result.shape) == expected.shape
    assert_same_bytes(torch.from_dlpack(result), expected)


@pytest.mark.parametrize(
    "options",
    [{"use_oneshot": True}, {"use_oneshot": False}, {"layout_code": 2}, {"scale_factor": 3}],
    ids=str,
)
def test_an_option_is_honoured(options):
    calls = [arguments_for(3, rank, torch.bfloat16) | options for rank in range(RANKS)]
    expected = expected_for(3, calls)

    def run(group):
        with create_allreduce_fusion_workspace(group=group) as workspace:
            scales = torch.full_like(expected["scale_out"], 0x55)
            codes = allreduce_fusion(
                **calls[group.rank], workspace=workspace, pattern=3, scale_out=scales
            )
        assert_same_bytes(codes, expected["quant_out"])
        assert_same_bytes(scales, expected["scale_out"])
        assert ("two-shot" in group.last_calls()) == (options.get("use_oneshot") is False)

    on_ranks(RANKS, run)


def test_a_sharded_residual_with_the_workspaces_own_buffers():
    calls = [arguments_for(1, rank, torch.bfloat16) for rank in range(RANKS)]
    expected = expected_for(1, calls)

    def run(workspace):
        call, rows = calls[workspace.rank], workspace.owned_rows(TOKENS)
        x = workspace.empty((TOKENS, HIDDEN), torch.bfloat16).copy_(call["input"])
        residual = call["residual_in"][rows].clone()
        own = call | {"input": x, "residual_in": residual, "residual_out": residual}
        norm = allreduce_fusion(**own, workspace=workspace, pattern=1, sharded_residual=True)
        assert_same_bytes(norm, expected["norm_out"])
        assert_same_bytes(residual, expected["residual_out"][rows])
        return rows

    assert on_workspaces(run) == [slice(0, 1), slice(1, 3), slice(3, 5)]


@pytest.mark.parametrize("outputs", [("input", "residual_in"), (None, "input")])
def test_outputs_may_be_the_inputs_in_inference_mode_with_a_parameter(outputs):
    expected = expected_for(1, [arguments_for(1, rank, torch.bfloat16) for rank in range(RANKS)])

    def run(workspace):
        call = arguments_for(1, workspace.rank, torch.bfloat16)
        call["rms_gamma"] = torch.nn.Parameter(call["rms_gamma"])
        with torch.inference_mode():
            call["input"] = call["input"].clone()
            norm, residual = map(call.get, outputs)
            norm = allreduce_fusion(
                **call, workspace=workspace, pattern=1, norm_out=norm, residual_out=residual
            )
        assert_same_bytes(norm, expected["norm_out"])
        assert_same_bytes(residual, expected["residual_out"])

    on_workspaces(run)


def test_the_arguments_are_flashinfers_in_their_order():
    call = """input workspace pattern launch_with_pdl trigger_completion_at_end output residual_out
        norm_out quant_out scale_out residual_in rms_gamma rms_eps scale_factor layout_code
        use_oneshot fp32_acc moe_reduction_device_num_experts moe_reduction_scale_input
        moe_reduction_active_experts_token_input moe_reduction_token_input
        expanded_idx_to_permuted_idx expert_scale_factor shared_expert_output
        block_quant_group_size weight_bias sharded_residual stream"""
    factory = """backend world_size rank max_token_num hidden_dim dtype gpus_per_node comm_backend
        force_oneshot_support group device"""
    assert list(inspect.signature(allreduce_fusion).parameters) == call.split()
    assert list(inspect.signature(create_allreduce_fusion_workspace).parameters) == factory.split()


@pytest.mark.parametrize(
    ("pattern", "change", "words"),
    [
        (1, {"pattern": 12}, "pattern is 12"),
        (1, {"rms_gamma": None}, "rms_gamma is missing"),
        (1, {"workspace": None}, "workspace must be one from create_"),
        (1, {"norm_out": np.frombuffer(bytes(4), np.float32)}, "norm_out .* read-only"),
        (1, {"residual_in": torch.zeros(1, 2)}, r"residual_in is f32\[1, 2\]"),
        (2, {"scale_factor": None}, "scale_factor is missing, and static FP8 needs it"),
        (3, {"scale_factor": None}, "scale_factor is missing, and NVFP4 needs it"),
        (2, {"scale_factor": 0}, "scale_factor is 0; it must be finite and positive"),
        (3, {"layout_code": comm.QuantizationSFLayout.SWIZZLED_8x4}, "8[xX]4"),
        (6, {"moe_reduction_device_num_experts": 7}, "moe_reduction_active_experts_token_input"),
        (6, {"moe_reduction_token_input": None}, "moe_reduction_token_input is missing"),
        (7, {"expanded_idx_to_permuted_idx": torch.zeros(3)}, "has 1 dimensions, not 2"),
        (8, {"block_quant_group_size": None}, "block_quant_group_size is missing"),
        (8, {"block_quant_group_size": 7}, "group_size is 7"),
    ],
)
def test_a_refused_argument_is_named_and_the_workspace_goes_on(pattern, change, words, workspace):
    call = arguments_for(pattern, 0, torch.float32) | {"workspace": workspace, "pattern": pattern}
    with pytest.raises((ValueError, TypeError), match=words):
        allreduce_fusion(**call | change)
    allreduce_fusion(**call)


def test_an_argument_that_the_pattern_does_not_use_is_ignored(workspace):
    unused = dict.fromkeys(["norm_out", "rms_eps", "quant_out", "expert_scale_factor"], "junk")
    assert allreduce_fusion(torch.ones(1, 2), workspace, 0, **unused).tolist() == [[1, 1]]


@pytest.mark.parametrize("pattern", [0, 3, 6, 7, 9])
def test_junk_in_any_one_argument_of_a_good_call_is_refused_or_survived(pattern, workspace):
    good = arguments_for(pattern, 0, torch.float32) | {"workspace": workspace, "pattern": pattern}
    refusals = throw_junk(lambda: allreduce_fusion, good)
    assert refusals["workspace"] == len(JUNK)


@pytest.mark.parametrize("name", [n for n in vars(Collectives) | vars(Messages) if n[0] != "_"])
def test_junk_in_any_one_argument_of_a_collective_is_refused_or_survived(name):
    good = {"input": torch.ones(2, 16), "output": torch.ones(2, 16), "destination": 0}
    good["buffer"] = good["input"]
    good |= {"sends": [(good["input"], 0)], "receives": [(good["output"], 0)]}
    wanted = inspect.signature(getattr(Group, name)).parameters
    good = {key: value for key, value in good.items() if key in wanted}
    refusals = throw_junk(lambda: getattr(Group(timeout=0.001), name), good)
    assert refusals["stream"] >= len(JUNK) - 1  # all but None


# ---- Workspaces


def test_a_workspace_says_what_it_is(workspace):
    assert isinstance(workspace, comm.AllReduceFusionWorkspace)
    assert (workspace.backend, workspace.world_size, workspace.rank) == ("shm", 1, 0)
    assert workspace.fallback is None
    assert workspace.is_buffer_size_sufficient(1, 2, 8, "float32", use_oneshot=True)
    assert not workspace.is_buffer_size_sufficient(1, 3, 8, np.float32)
    assert not workspace.is_buffer_size_sufficient(2, 1, 1, torch.float16)
    kinds = [type(workspace.empty(2, dtype)) for dtype in (np.float32, np.dtype("i4"), "bfloat16")]
    assert kinds == [np.ndarray, np.ndarray, hetra.Tensor]


def test_destroying_may_be_repeated_and_any_later_use_raises(workspace):
    x = workspace.empty(2, torch.float32).fill_(3)
    with held(hetra.Stream()) as stream:
        queued = allreduce_fusion(x, workspace, 0, stream=stream)
        workspace.destroy()
        workspace.destroy()
    stream.synchronize()
    assert queued.tolist() == x.tolist() == [3, 3]
    assert workspace.backend == "shm"
    assert not workspace.is_buffer_size_sufficient(1, 1, 1, "float16")
    for use in (lambda: allreduce_fusion(x, workspace, 0), lambda: workspace.empty(1, "int8")):
        with pytest.raises(hetra.InvalidStateError, match="the workspace has been closed"):
            use()


def test_a_rank_that_raises_and_closes_in_finally_is_seen_to_have_left():
    def fail(group):
        try:
            raise KeyError
        finally:
            group.close()

    def run(group):
        with create_allreduce_fusion_workspace(group=group) as workspace:
            if group.rank == 1:
                with pytest.raises(KeyError):
                    fail(group)
            else:
                with pytest.raises(hetra.PeerLeftError, match="rank 1"):
                    allreduce_fusion(torch.ones(2, 2), workspace, 0)

    on_ranks(2, run)


def test_a_communicator_makes_a_group_that_goes_with_the_workspace():
    peers = Communicator.connect(2)

    def run(rank):
        with comm.AllReduceFusionContext("mnnvl", 2, rank, comm_backend=peers[rank]) as workspace:
            assert allreduce_fusion(np.ones(1, np.float32), workspace, 0) == 2
            if rank == 0:
                with pytest.raises(hetra.PeerLeftError):
                    allreduce_fusion(np.ones(1, np.float32), workspace, 0)

    on_threads(2, run)


def test_a_rank_with_a_wrong_argument_tells_the_others():
    peers = Communicator.connect(2)

    def run(rank):
        with pytest.raises([hetra.AbortedError, ValueError][rank], match="rank is 0, but"):
            create_allreduce_fusion_workspace(rank=0, comm_backend=peers[rank])

    on_threads(2, run)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"backend": "gloo"}, "backend is 'gloo'"),
        ({"world_size": 2}, "world_size is 2"),
        ({"rank": "0"}, "rank must be an integer, not str"),
        ({"hidden_dim": 8}, "all of max_token_num"),
        ({"group": 3}, "group must be"),
        ({"comm_backend": 3}, "Get_rank"),
    ],
)
def test_the_factory_names_a_bad_argument(arguments, words):
    with pytest.raises((ValueError, TypeError), match=words):
        create_allreduce_fusion_workspace(**arguments)


class Faulty(comm.AllReduceFusionWorkspace):
    backend = is_buffer_size_sufficient = None

    def destroy(self):
        raise OSError("stuck")


def test_a_workspace_that_is_collected_warns_and_cleans_up():
    group = Group()
    with pytest.warns(ResourceWarning) as caught:  # noqa: PT031
        create_allreduce_fusion_workspace(group=group).destroy()
        create_allreduce_fusion_workspace(group=group)
        Faulty(1, 0)
        Faulty.__new__(Faulty)
    assert [str(warning.message).partition(":")[0] for warning in caught] == [
        "Workspace was not destroyed",
        "Faulty was not destroyed",
        "Faulty could not be cleaned up",
    ]
    with pytest.raises(TypeError, match="abstract"):
        comm.AllReduceFusionWorkspace(1, 0)


def test_collecting_raises_nothing_even_if_warnings_are_errors(monkeypatch):
    raised = []
    monkeypatch.setattr("sys.unraisablehook", raised.append)
    with warnings.catch_warnings(action="error"):
        Faulty(1, 0)
        gc.collect()
    assert raised == []


# ---- Cliques


@pytest.mark.parametrize("pattern", [0, 5, 7])
def test_one_thread_makes_the_fused_call_of_every_rank(pattern):
    calls = [arguments_for(pattern, rank, torch.float16) for rank in range(RANKS)]
    lists = {name: [call[name] for call in calls] for name in calls[0]}
    with comm.Clique(["cpu"] * RANKS, TOKENS, HIDDEN, torch.float16) as clique:
        assert [workspace.rank for workspace in clique.workspaces] == [0, 1, 2]
        results = clique.allreduce_fusion(pattern=pattern, **lists)
    assert len(results) == RANKS
    for result in results:
        assert_same_bytes(result, expected_for(pattern, calls)[result_name(pattern)])


def test_a_call_on_a_clique_that_is_being_closed_is_told_so():
    clique = comm.Clique(["cpu"])
    [workspace] = clique.workspaces

    def call_midway():
        with pytest.raises(hetra.InvalidStateError, match="the clique has been closed"):
            clique.all_reduce([np.ones(1)])

    workspace.destroy = call_midway
    clique.close()


def test_a_clique_makes_every_ranks_call_or_none():
    clique, parts = comm.Clique(["cpu", "cpu"]), [np.array([1, 5]), np.array([4, 2])]
    with pytest.raises(ValueError, match="input has 1 items, for 2 ranks"):
        clique.all_reduce(parts[:1])
    with pytest.raises(TypeError, match="input must be a tensor"):
        clique.all_reduce([parts[0], "text"])
    with pytest.raises(TypeError, match="unexpected keyword argument 'gamma'"):
        clique.allreduce_fusion(parts, 1, gamma=None)
    with held(hetra.Stream()) as stream:
        results = clique.all_reduce(
            [part.copy() for part in parts], parts, "maximum", stream=stream
        )
    stream.synchronize()
    assert np.array_equal(results, [[4, 5]] * 2)
    assert on_threads(2, lambda rank: clique.groups[rank].all_reduce(parts[rank])[0]) == [8, 8]
    clique.close()
    with pytest.raises(hetra.InvalidStateError, match="the clique has been closed"):
        clique.all_reduce(parts)
