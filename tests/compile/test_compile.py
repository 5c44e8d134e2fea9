import copy

import pytest
import torch
import torch._inductor.compile_fx

import torch_npu
from examples import demo

pytestmark = pytest.mark.xdist_group("compile")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def fused(x, gamma):
    return torch_npu.npu_swiglu(torch_npu.npu_rms_norm(x, gamma)[0]) * 2


def with_gradients(function, *inputs):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    result = function(*leaves)
    return [result, *torch.autograd.grad(result.square().sum(), leaves)]


@pytest.mark.parametrize("backend", ["inductor", "aot_eager", "npu", "npugraphs", "npugraph_ex"])
def test_fused_ops_with_dynamic_shapes_and_backward(backend):
    compiled = torch.compile(fused, backend=backend, fullgraph=True, dynamic=True)
    gamma = torch.randn(8, device="npu:1")
    for rows in (3, 5):
        x = torch.randn(rows, 8, device="npu:1")
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert all(map(torch.equal, with_gradients(compiled, x, gamma), with_gradients(fused, x, gamma)))


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
def test_views_of_results_whose_inputs_were_transposed(backend):
    def function(x):
        y = x.transpose(0, 2).clone()
        y.mul_(3)
        return (x.permute(1, 2, 0) + 1).permute(2, 0, 1).reshape(-1) * y.transpose(0, 2).view(-1)

    x = torch.randn(2, 3, 4, device="npu")
    compiled = torch.compile(function, backend=backend, fullgraph=True)
    torch.testing.assert_close(with_gradients(compiled, x), with_gradients(function, x))


def test_the_demo_model_trains_as_it_does_eagerly():
    model, losses = demo.Llama().npu(), []
    for trained in (copy.deepcopy(model), torch.compile(model, fullgraph=True)):
        torch.manual_seed(1)
        losses.append(demo.train(trained, 3))
    assert losses[1] == pytest.approx(losses[0], rel=1e-3)


def test_dropout_draws_as_eager_does():
    def function(x):
        return torch.nn.functional.dropout(x) + torch.rand_like(x)

    x, results = torch.ones(32, device="npu"), []
    for run in (function, torch.compile(function, mode="reduce-overhead")):
        torch.manual_seed(1)
        results.append(run(x))
    assert torch.equal(*results)


def test_device_functions_autocast_and_streams_do_not_break_the_graph():
    side = torch.npu.Stream()

    def function(x):
        if torch.npu.is_available() and torch.npu.device_count() > 1:
            x = x.npu(torch.npu.current_device())
        with torch.npu.amp.autocast():
            y = torch_npu.npu_format_cast(x, torch_npu.Format.FRACTAL_NZ) @ x
        side.wait_stream(torch.npu.current_stream())
        with torch.npu.stream(side):
            y = y + 1
        torch.npu.current_stream().wait_stream(side)
        return y

    x = torch.randn(4, 4)
    result = torch.compile(function, fullgraph=True)(x)
    assert result.dtype == torch.float16 and torch.equal(result, function(x))


def test_the_cards_rules_still_apply():
    x = torch.ones(3, dtype=torch.complex64).npu()
    with pytest.raises(RuntimeError, match="DT_COMPLEX64"):
        torch.compile(lambda x, index: x[index], fullgraph=True)(x, torch.tensor([0]).npu())
    assert torch.compile(lambda x: x.double() + 1, fullgraph=True)(torch.ones(2).npu()).dtype == torch.float32


def test_kernels_and_rules_are_not_compiled_when_dynamo_runs_a_function_eagerly():
    def function(x, counts):
        for _ in range(1):
            torch._dynamo.graph_break()  # inside a loop, so Dynamo gives up on the whole function
        return torch_npu.npu_swiglu(x.repeat_interleave(counts, 0).log_softmax(1)).double()

    graphs, inputs = [], (torch.randn(2, 8).half().npu().requires_grad_(), torch.tensor([2, 1]).npu())
    expected, frames = function(*inputs), torch._dynamo.utils.counters["frames"]
    before = frames["total"]
    result = torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph)(*inputs)
    assert torch.equal(result, expected)
    assert (graphs, frames["total"] - before) == ([], 1)


def test_cpu_graphs_still_go_to_inductor(monkeypatch):
    seen = []
    monkeypatch.setattr(torch._inductor.compile_fx, "compile_fx", lambda graph, *_, **__: seen.append(graph) or graph)
    compiled = torch.compile(lambda x: x + 1)
    for device in ("npu", "cpu"):
        assert compiled(torch.ones(1, device=device)).item() == 2
        assert len(seen) == (device == "cpu")


def test_export_and_fx_trace_through_fused_ops():
    class Model(torch.nn.Module):
        def forward(self, x, gamma):
            return fused(x, gamma)

    inputs = torch.randn(3, 8, device="npu"), torch.randn(8, device="npu")
    for traced in (torch.export.export(Model(), inputs).module(), torch.fx.symbolic_trace(Model())):
        assert "npu_rms_norm" in traced.code
        assert torch.equal(traced(*inputs), fused(*inputs))
