import contextlib
import copy
import queue
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from safelaunch.agent.remedies import Site, chunked_loss
from safelaunch.agent.strategies.fsdp import FsdpStrategy
from tests.jobs.losses import Whole

torch.manual_seed(0)
HEAD, HIDDEN = nn.Linear(8, 50), torch.randn(3, 11, 8, requires_grad=True)
STATUS = SimpleNamespace(in_model=contextlib.nullcontext)
LABELS = torch.randint(50, (3, 11)).masked_fill(torch.rand(3, 11) < 0.3, -100)


@contextlib.contextmanager
def chunking():
    """The 33 tokens make three chunks."""
    declined = []
    strategy = SimpleNamespace(lockstep=False, sharded=False, hold=lambda module: None, gathered=contextlib.nullcontext)
    with chunked_loss.applied(Site(None, STATUS, strategy, None, [], HEAD, 33, decline=declined.append)):
        yield declined


def scaled_in_place(logits):
    logits /= 3
    return cross_entropy(logits.view(-1, 50), LABELS.view(-1))


def written(write):
    """The loss reads a view that was made before the write."""

    def loss_of(logits):
        rows, copy = logits.float().view(-1, 50), logits[:, 1:].contiguous()
        write(logits)
        return cross_entropy(rows, LABELS.view(-1)) + cross_entropy(copy.transpose(1, 2), LABELS[:, 1:])

    return loss_of


CHUNKED = {
    "scaled_through_a_view": written(lambda x: x.view(-1, 50).mul_(3)),
    "shifted": lambda x: cross_entropy(x.float()[..., :-1, :].contiguous().view(-1, 50), LABELS[:, 1:].reshape(-1)),
    "summed": lambda x: cross_entropy(x.reshape(-1, x.size(-1)), LABELS.flatten(), reduction="sum") / 7,
    "transposed": lambda x: cross_entropy(x.transpose(1, 2), LABELS, reduction="none").square().mean(),
    "capped": lambda x: cross_entropy((torch.tanh(x / 2) * 2).flatten(0, 1), LABELS.flatten(), label_smoothing=0.1),
    "picked": lambda x: nn.CrossEntropyLoss()(x[LABELS != -100], LABELS[LABELS != -100]),
    "with_accuracy": lambda x: cross_entropy(x.view(-1, 50), LABELS.view(-1)) + (x.argmax(-1) == LABELS).sum(),
    "in_place": scaled_in_place,
}
WHOLE = {
    "log_softmax": lambda x: x.log_softmax(-1)[..., 3].mean(),
    "some_classes": lambda x: cross_entropy(x[..., :20].reshape(-1, 20), LABELS.view(-1) % 20),
    "class_weights": lambda x: cross_entropy(x.view(-1, 50), LABELS.view(-1), torch.arange(50.0)),
}


@pytest.mark.parametrize("name", [*CHUNKED, *WHOLE])
def test_the_same_loss_and_gradients(name):
    loss_of, inputs = {**CHUNKED, **WHOLE}[name], [HIDDEN, *HEAD.parameters()]
    whole = loss_of(HEAD(HIDDEN))
    rows = queue.SimpleQueue()  # what the head adds to a list would be taken back
    with HEAD.register_forward_hook(lambda _, args, output: rows.put(output.numel() // 50)):
        with chunking() as declined:
            chunked = loss_of(HEAD(HIDDEN))
        found = torch.autograd.grad(chunked, inputs)
    torch.testing.assert_close([chunked, *found], [whole, *torch.autograd.grad(whole, inputs)])
    assert (not declined) == (max(rows.get() for _ in range(rows.qsize())) <= 16) == (name in CHUNKED)


WRITES = {
    "rows": lambda x: [x[row].masked_fill_(torch.arange(50) > 20 + row, -5) for row in range(3)],
    "some_classes_of_a_row": lambda x: x[1][:, 30:].fill_(-5),
    "a_slice": lambda x: x[:, :4].div_(2),
    "overlapping": lambda x: [each.add_(torch.arange(50.0)) for each in (x[0], x[:2])],
    "all": lambda x: x.add_(torch.arange(50.0)),
    "a_copy": lambda x: x[LABELS > 9].zero_(),
    "without_gradients": torch.no_grad()(lambda x: x[0].clamp_(-0.1, 0.1)),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", WRITES)
def test_a_write_through_a_view_reaches_all_the_others(name, mode):
    with mode():
        with chunking():
            chunked = written(WRITES[name])(HEAD(HIDDEN))
        losses = chunked, written(WRITES[name])(HEAD(HIDDEN))
    torch.testing.assert_close(*losses)
    if chunked.requires_grad:
        torch.testing.assert_close(*(torch.autograd.grad(each, HIDDEN) for each in losses))


def test_a_view_stays_where_it_was_when_its_index_moves_on():
    with chunking():
        logits, offset = HEAD(HIDDEN), torch.tensor(2)
    views = logits[:, offset], logits[:, offset : offset + 3]
    offset += 5
    torch.testing.assert_close([view + 0 for view in views], [HEAD(HIDDEN)[:, 2], HEAD(HIDDEN)[:, 2:5]])


def test_a_look_at_a_few_of_them_leaves_the_rest_uncomputed():
    with chunking():
        logits = HEAD(HIDDEN)
    assert (logits[:, -1].softmax(-1).shape, logits.view(-1, 50).whole) == ((3, 50), None)


def test_a_hook_that_comes_after_the_loss_is_refused():
    with chunking():
        cross_entropy((logits := HEAD(HIDDEN)).view(-1, 50), LABELS.view(-1))
    with pytest.raises(RuntimeError, match="gradient of the logits"):
        logits.register_hook(print)


def test_inside_a_checkpoint_of_the_jobs_own():
    def loss_of(hidden):
        return CHUNKED["summed"](HEAD(hidden.tanh())).exp()

    with chunking():
        chunked = checkpoint(loss_of, HIDDEN, use_reentrant=False)
    inputs = [HIDDEN, *HEAD.parameters()]
    torch.testing.assert_close(*(torch.autograd.grad(loss.log(), inputs) for loss in (chunked, loss_of(HIDDEN))))


def test_a_first_look_without_gradients_does_not_cut_the_graph():
    with chunking():
        logits = HEAD(HIDDEN)
    with torch.no_grad():
        logits.max()
    torch.testing.assert_close(*(torch.autograd.grad(x.square().sum(), HIDDEN) for x in (logits, HEAD(HIDDEN))))


class Copy(torch.autograd.Function):
    """As ZeRO 3 passes every output through one. This one turns the gradient round, so it must not be left out."""

    @staticmethod
    def forward(context, logits):
        return logits.detach()

    @staticmethod
    def backward(context, gradient):
        return -gradient


@pytest.mark.parametrize(
    "loss_of",
    [
        lambda x: Whole.apply(x.view(-1, 50), LABELS.view(-1)),
        lambda x: cross_entropy(Copy.apply(x).view(-1, 50), LABELS.view(-1)),
        lambda x: Copy.apply(x).square().sum(),
    ],
)
def test_a_gradient_through_an_autograd_function_is_never_dropped(loss_of):
    with pytest.raises(RuntimeError, match="chunked_loss cannot stand in"), chunking():
        torch.autograd.backward(loss_of(HEAD(HIDDEN)) + HIDDEN.sum())


def test_a_wrapper_that_hooks_or_copies_every_output_has_no_logits_computed():
    rows = queue.SimpleQueue()  # what the head adds to a list would be taken back
    with HEAD.register_forward_hook(lambda _, args, output: rows.put(output.numel() // 50)):
        with chunking():
            logits = Copy.apply(HEAD(HIDDEN))
        assert (logits.requires_grad, rows.qsize()) == (True, 0)
        predicted = logits.argmax(-1)
    assert max(rows.get() for _ in range(rows.qsize())) <= 16
    assert torch.equal(predicted, HEAD(HIDDEN).argmax(-1))


def test_a_wrappers_hook_runs_for_each_chunk_and_any_other_sees_the_whole_gradient():
    def wrappers(gradient):
        return gradient / 4

    wrappers.__module__, seen = "deepspeed.runtime.utils", []
    (whole,) = torch.autograd.grad(cross_entropy(HEAD(HIDDEN).view(-1, 50), LABELS.view(-1)), HIDDEN)
    for hook, chunked, share in ((wrappers, True, 4), (seen.append, False, 1)):
        with chunking():
            logits = HEAD(HIDDEN)
        assert logits.grad_fn is not None
        logits.register_hook(hook)
        (found,) = torch.autograd.grad(cross_entropy(logits.view(-1, 50), LABELS.view(-1)), HIDDEN)
        torch.testing.assert_close(found, whole / share)
        assert (logits.whole is None) == chunked
    assert [gradient.shape for gradient in seen] == [logits.shape]


def test_a_loss_outside_a_model_that_fsdp_shards_again_after_its_forward(mesh):
    plain = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 50))
    model = fully_shard(copy.deepcopy(plain), mesh=mesh, reshard_after_forward=True)
    strategy = SimpleNamespace(lockstep=True, sharded=True, hold=lambda module: None, _outer=model)
    strategy.gathered = lambda module: FsdpStrategy.gathered(strategy, module)
    site, loss_of = Site(None, STATUS, strategy, None, [], model[1], 33, decline=lambda why: None), CHUNKED["summed"]
    with chunked_loss.applied(site), torch.no_grad():
        torch.testing.assert_close(loss_of(model(HIDDEN.detach())), loss_of(plain(HIDDEN)))
    assert hasattr(model[1].weight, "full_tensor")
    with chunked_loss.applied(site):
        logits = model(HIDDEN.detach())
    loss_of(logits).backward()
    loss_of(plain(HIDDEN.detach())).backward()
    found = [each.grad.full_tensor() for each in model.parameters()]
    torch.testing.assert_close(found, [each.grad for each in plain.parameters()])


def test_logits_that_are_read_later_come_from_the_head_as_it_was_switched():
    class Switched(nn.Linear):
        is_on = True

        def forward(self, x):
            return super().forward(x) * (1 + self.is_on)

    head = Switched(8, 50)
    strategy = SimpleNamespace(lockstep=False, sharded=False, hold=id, gathered=contextlib.nullcontext)
    true = head(HIDDEN)
    with chunked_loss.applied(Site(None, STATUS, strategy, None, [], head, 33, decline=id)):
        logits = head(HIDDEN)
        loss = cross_entropy(logits.view(-1, 50), LABELS.view(-1))
    head.is_on = False
    whole = cross_entropy(true.view(-1, 50), LABELS.view(-1))
    torch.testing.assert_close(*(torch.autograd.grad(each, head.weight) for each in (loss, whole)))
    assert logits.exp().equal(true.exp()) and not head.is_on
