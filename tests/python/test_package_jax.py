"""JAX's arrays, which are immutable, and its dtypes."""

from package_helpers import run_script

# In a process of its own, since JAX starts threads and warns of every later fork.
SCRIPT = """
    import jax, jax.numpy as jnp, numpy as np, pytest
    import hetra
    from hetra import comm, dag

    for name in "float32", "bfloat16", "float8_e4m3fn", "int32", "bool":
        for dtype in getattr(jnp, name), jnp.dtype(name):
            assert hetra.empty(1, dtype).dtype == name
    assert hetra.zeros(1).to(jnp.float16).dtype == "float16"

    def same(found, expected):
        assert isinstance(found, jax.Array) and found.dtype == expected.dtype.name, found
        assert np.asarray(found).tolist() == expected.tolist()

    graph = dag.Graph()
    compiled = graph.compile(graph.copy(graph.input((2, 128), jnp.bfloat16), jnp.float32))
    rows = np.arange(256.0).reshape(2, 128).astype(jnp.bfloat16)
    with comm.Clique(["cpu"], 2, 128, jnp.bfloat16) as clique:
        for call in [
            lambda x, gamma: hetra.add_rms_norm(x, x, gamma),
            lambda x, gamma: hetra.add_rms_norm(x, x, gamma, stream=hetra.Stream()),
            lambda x, gamma: hetra.dropout(x, generator=hetra.Generator(1)),
            lambda x, gamma: hetra.quantize(x, "fp8_group")[0],
            lambda x, gamma: hetra.quantize(x, "fp8_dynamic")[1],
            lambda x, gamma: hetra.moe_combine(x.reshape((1, 2, 128)), np.ones((1, 2), "f4")),
            lambda x, gamma: comm.allreduce_fusion(x, clique.workspaces[0], 1, rms_gamma=gamma),
            lambda x, gamma: clique.allreduce_fusion([x], 10, rms_gamma=gamma)[0],
            lambda x, gamma: compiled(x),
        ]:
            x, gamma = jnp.asarray(rows), jnp.asarray(rows[1])
            same(call(x, gamma), call(hetra.from_dlpack(x), hetra.from_dlpack(gamma)))
        mine = hetra.empty((2, 128), jnp.bfloat16)
        assert comm.allreduce_fusion(x, clique.workspaces[0], 0, output=mine) is mine
    assert hetra.add_rms_norm(x, x, gamma, norm_out=mine) is mine
    assert compiled(x, out=(mine := hetra.empty((2, 128)))) is mine

    # JAX has no such dtype, or would narrow it.
    assert hetra.quantize(x, "nvfp4", scale_factor=1.0)[0].dtype == "float4_e2m1fn_x2"
    graph, large = dag.Graph(), np.array([2**40])
    graph.input(x.shape, x.dtype)
    assert graph.compile(graph.copy(graph.constant(large)))(x).tolist() == [2**40]

    with pytest.raises(ValueError, match="output is written, but it is read-only"):
        hetra.fill(x, 0)
    print("done")
"""


def test_jax_gives_inputs_and_dtypes_and_gets_the_outputs_that_are_omitted():
    assert run_script(SCRIPT, JAX_PLATFORMS="cpu") == "done\n"
