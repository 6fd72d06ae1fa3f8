"""Spill in this process. A full memory is played by an operation that fails once."""

import os

import pytest
import torch
from torch import nn

from safelaunch.agent.remedies.spill import operations
from safelaunch.agent.remedies.spill.operations import Spill
from safelaunch.agent.runtime import device

pytestmark = pytest.mark.slow
failures = []


@torch.library.custom_op("spill_test::copy", mutates_args=())
def fragile(x: torch.Tensor) -> torch.Tensor:
    if failures:
        raise failures.pop()
    return x.clone()


fragile.register_autograd(lambda context, gradient: fragile(gradient))


@torch.library.custom_op("spill_test::add", mutates_args=("x",))
def fragile_in_place(x: torch.Tensor) -> None:
    x += 1
    raise MemoryError


@pytest.fixture
def spill(worker_with):
    made = Spill(worker_with())
    torch.optim.SGD(nn.Linear(1, 1).parameters())  # this imports dynamo, as in any job that trains
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # with more, the first computation of a process sometimes rounds in another way
    yield made
    torch.set_num_threads(threads)
    made.disarm()
    failures.clear()


def armed(spill):
    spill.arm([device.Host()], eager=False)
    return spill


def layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(128, 128), nn.Tanh(), nn.Dropout(), nn.Linear(128, 128), nn.Sigmoid())


def gradients(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_storage_moves_once_and_the_gradients_are_the_same(spill, phase):
    def run(fails):
        model = layers()
        hidden = model[1](model[0](torch.randn(256, 128)))  # saved by the tanh, and twice by the product
        other = model(torch.randn(256, 128)).sum()  # a graph that the failing operation knows nothing of
        hidden = (hidden * hidden).sum(0)
        failures.extend([MemoryError()] * (fails == "forward"))
        loss = fragile(hidden.sum() + other)
        failures.extend([MemoryError()] * (fails == "backward"))
        loss.backward()
        return gradients(model)

    expected = run(None)
    armed(spill)
    assert torch.equal(run(phase), expected)
    assert spill.toll.moved == 7 * 256 * 128 * 4  # two inputs, two tanhs, the mask, its result and the sigmoid


def test_what_the_script_still_holds_stays(spill):
    armed(spill)
    held = torch.randn(256, 128, requires_grad=True).exp()
    failures.append(MemoryError())
    with pytest.raises(MemoryError):
        fragile(held)
    assert not spill.toll.moved


def test_an_operation_that_may_have_written_is_not_repeated(spill):
    armed(spill)
    loss, counter = layers()(torch.randn(256, 128)).sum(), torch.zeros(1)
    with pytest.raises(MemoryError):
        fragile_in_place(counter)
    assert counter == 1 and loss.requires_grad


def test_the_scripts_own_hooks_keep_what_they_have(spill):
    armed(spill)
    unpacked, model = [], layers()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: [x.detach()], lambda box: unpacked.append(1) or box[0]):
        inner = model[:2](torch.randn(256, 128))
    loss = model[2:](inner).sum()
    failures.append(MemoryError())
    fragile(loss).backward()
    assert spill.toll.moved and unpacked


def a_write_in_place_is_still_noticed():
    hidden = torch.ones(3, requires_grad=True).exp()
    hidden += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        hidden.sum().backward()
    return hidden


def transforms():
    return torch.func.vmap(torch.func.grad(lambda row: layers()[:2](row).sum()), randomness="same")(torch.ones(3, 128))


def sparse():
    table = nn.Embedding(9, 4, sparse=True)
    table(torch.tensor([1, 1, 5])).sum().backward()
    return (torch.eye(9).to_sparse_csr() @ table.weight.grad.to_dense()).detach()


def nested():
    rows = [torch.ones(2, 4), torch.ones(3, 4)]
    both = torch.nested.nested_tensor(rows) * 2, torch.nested.nested_tensor(rows, layout=torch.jagged).sin()
    return both[0].to_padded_tensor(0).sum() + both[1].values().sum()


def scripted_and_traced():
    model = layers().eval()
    return torch.jit.script(model)(torch.ones(2, 128)) + torch.jit.trace(model, torch.ones(2, 128))(torch.ones(2, 128))


def compiled():
    graphs = []
    result = torch.compile(
        lambda x: x.sin() + torch.ones(2), backend=lambda graph, _: graphs.append(1) or graph.forward
    )(torch.ones(2))
    torch._dynamo.reset()
    return result * len(graphs)


def exported():
    return torch.export.export(layers().eval(), (torch.ones(2, 128),)).module()(torch.ones(2, 128))


def other_modes():
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter, torch.inference_mode(), torch.autocast("cpu"):
        result = layers()(torch.ones(2, 128))
    with torch.device("meta"):
        return result * counter.get_total_flops() * layers()(torch.ones(2, 128)).numel()


def a_transformer_and_an_lstm():
    model = nn.Sequential(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), nn.BatchNorm1d(5), nn.LSTM(16, 8))
    output = model(torch.randn(3, 5, 16))[0]
    loss = output.sigmoid().prod(1).sum() + output.sigmoid().cumprod(2).sum() + output.max()
    loss.backward()
    return gradients(model)


def a_product_in_inference_mode():
    layer = nn.Linear(64, 64)
    with torch.inference_mode():
        return layer(torch.randn(9, 5, 64).transpose(0, 1))


def compiled_whole():
    return torch.compile(layers().eval(), backend="eager", fullgraph=True)(torch.ones(2, 128))


def forked():
    if not (child := os.fork()):
        os._exit(torch._C._len_torch_dispatch_stack())
    return torch.tensor(os.waitpid(child, 0)[1])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "code",
    [
        *(a_write_in_place_is_still_noticed, transforms, sparse, nested, scripted_and_traced, compiled, exported),
        *(other_modes, a_transformer_and_an_lstm, a_product_in_inference_mode, compiled_whole, forked),
    ],
)
def test_with_room_it_changes_nothing(spill, code):
    torch.manual_seed(0)
    expected = code()
    torch.manual_seed(0)
    armed(spill)
    assert torch.equal(code(), expected)
    spill.disarm()
    assert not torch._C._len_torch_dispatch_stack()


def test_it_may_begin_and_end_inside_inference_mode(spill):
    with torch.inference_mode():
        armed(spill)
    failures.append(MemoryError())
    fragile(layers()(torch.randn(256, 128)).sum())
    assert spill.toll.moved
    with torch.inference_mode():
        spill.disarm()
    assert torch.ones(2).sum() == 2


def test_taking_back_a_batch_norm_is_no_write_to_what_autograd_has_saved(worker_with):
    mean, variance = torch.zeros(3), torch.ones(3)
    given = torch.ones(2, 3), None, None, mean, variance
    undo = operations._note_statistics(Spill(worker_with()), torch.ops.aten.cudnn_batch_norm.default, given, {})
    mean.data.add_(1)
    undo()
    assert (mean.tolist(), mean._version) == ([0, 0, 0], 0)
