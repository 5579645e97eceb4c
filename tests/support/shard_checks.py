"""What each rank does in test_sharding.py. All ranks start from one seed."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import legendretron_fast as lf
from legendretron_fast import LinearLoss
from legendretron_fast.distributed import shard_classes
from support import assert_close, batch, error, evaluate, twin
from support.head import CPU, Unfused, head_batch, head_results, make_loss

CLASSES = 26  # ragged over three ranks; and under "softmax+", over two


@functools.cache
def mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def spread(tensor, dim):
    placement = Replicate() if dim is None else Shard(dim)
    return distribute_tensor(tensor, mesh(), [placement], src_data_rank=None)


def whole(results):
    return {n: t.full_tensor() if isinstance(t, DTensor) else t for n, t in results.items()}


def lopsided(logits):
    """This rank's columns, in a split that no DTensor has: the first rank holds one."""
    edges = [0, 1, logits] if dist.get_world_size() == 2 else [0, 1, logits - 5, logits]
    return slice(*edges[dist.get_rank() :][:2])


def dtensor_logits(loss, backend):
    criterion = make_loss(loss, CLASSES, backend)
    x, y = batch(criterion, 7, CLASSES, backend, torch.float64)
    y[:3] = torch.tensor([0, CLASSES - 1, -100])
    truth, predicted = evaluate(twin(criterion), x, y), twin(criterion).predict(x)
    shard_classes(criterion, mesh())
    assert all(isinstance(p, DTensor) for p in criterion.parameters())
    assert_close(whole(evaluate(criterion, spread(x, 1), y)), truth, 1e-10)
    assert torch.equal(criterion.predict(spread(x, 1)), predicted)


def local_logits(loss, case, backend=CPU):
    options = {"reduction": "none"}
    if case != "masked shard":
        options |= {"weight": torch.rand(CLASSES), "label_smoothing": 0.1}
        options |= {"z_loss": 0.01, "softcap": 6.0}
    criterion = make_loss(loss, CLASSES, backend, **options)
    x, y = batch(criterion, 6, CLASSES, CPU, torch.float64)
    own, upstream = lopsided(x.shape[1]), torch.randn(6)
    last = own.stop == x.shape[1]
    own_targets = slice(own.start, None if last else own.stop)
    if case == "masked shard":
        x[:, 0], x[1, 1:], y = -torch.inf, -torch.inf, y.clamp_min(1)
        x[1, 0], y[1] = 1.0, 0  # here every other shard is masked
    elif case == "probabilities":
        y = torch.randn(6, CLASSES, dtype=torch.float64).softmax(1)
    truth = evaluate(twin(criterion), x, y, upstream)
    shard_classes(criterion, local_logits=own.stop - own.start)
    ours = evaluate(criterion, x[:, own], y[:, own_targets] if y.dim() == 2 else y, upstream)
    for name, columns in (("input", own), ("rows", own), ("target", own_targets)):
        if name in truth:
            # Judged beside the whole gradient, since one column's can be all but zero.
            ours[name], part = truth[name].clone(), ours[name]
            ours[name][..., columns] = part
    assert_close(ours, truth, 1e-10)


def other_shapes_and_dtypes():
    criterion = make_loss("net_canonical", CLASSES, CPU, torch.float32)
    unsharded = copy.deepcopy(criterion)
    shard_classes(criterion, mesh())
    for shape, dtype, tolerance in [
        ((2, CLASSES, 3), torch.float32, 1e-5),
        ((CLASSES,), torch.float32, 1e-5),
        ((5, CLASSES), torch.bfloat16, 1e-2),
        ((0, CLASSES), torch.float32, 0),
    ]:
        x, dim = (3 * torch.randn(shape)).to(dtype), min(1, len(shape) - 1)
        y = torch.randint(CLASSES, x.sum(dim).shape)
        ours = whole(evaluate(criterion, spread(x, dim), spread(y, None)))
        assert_close(ours, evaluate(unsharded, x, y), tolerance)
        assert torch.equal(criterion.predict(spread(x, dim)), unsharded.predict(x))


def classes_last():
    criterion = lf.LegendreTronLoss(CLASSES, init="paper", class_dim=-1, dtype=torch.float64)
    unsharded = copy.deepcopy(criterion)
    shard_classes(criterion, mesh())
    x, y = torch.randn(4, 5, CLASSES, dtype=torch.float64), torch.randint(CLASSES, (4, 5))
    assert_close(whole(evaluate(criterion, spread(x, 2), y)), evaluate(unsharded, x, y), 1e-9)
    for allowed in None, torch.arange(CLASSES) % 3 == 0:
        expected = unsharded.predict(x, allowed=allowed)
        assert torch.equal(criterion.predict(spread(x, 2), allowed=allowed), expected)
    assert (
        lf.CanonicalLinkLoss.from_link(shard_classes(lf.CanonicalLinkLoss(9), mesh()), 4).terms == 3
    )


def dtensor_head(loss, reduction, backend=CPU):
    criterion = make_loss(loss, CLASSES, backend, reduction=reduction, weight=torch.rand(CLASSES))
    tensors, y = head_batch(criterion, (2, 5), CLASSES, CPU)
    y[0, 2] = -100
    upstream = torch.randn(y.shape if reduction == "none" else ())
    truth = head_results(Unfused(twin(criterion)), tensors, y, upstream)
    top = LinearLoss(twin(criterion)).topk(**tensors, k=15)
    head = LinearLoss(shard_classes(criterion, mesh()), chunk_rows=4)
    # Features come replicated or, under sequence parallelism, split by position.
    dims = {"features": 1 if reduction == "none" else None, "weight": 0, "bias": 0}
    tensors = {name: spread(tensor, dims[name]) for name, tensor in tensors.items()}
    assert_close(whole(head_results(head, tensors, y, upstream)), truth, 1e-10)
    torch.testing.assert_close(head.topk(**tensors, k=15), top)


def local_head():
    criterion = make_loss("legendretron", CLASSES, CPU)
    tensors, y = head_batch(criterion, (9,), CLASSES, CPU)
    tensors["bias"][:4], y = -torch.inf, y.clamp_min(4)
    truth, own = head_results(Unfused(twin(criterion)), tensors, y), lopsided(CLASSES)
    head = LinearLoss(shard_classes(criterion, local_logits=own.stop - own.start))
    for results in (truth, tensors):
        results |= {name: results[name][own] for name in ("weight", "bias")}
    truth["rows"] = truth["rows"][..., own]
    assert_close(head_results(head, tensors, y), truth, 1e-10)
    ranked = head.topk(**tensors, k=CLASSES).indices
    assert (ranked.sort().values == torch.arange(CLASSES)).all() and (ranked[:, -4:] < 4).all()
    compiled = torch.compile(head, backend="eager")
    assert_close(head_results(compiled, tensors, y), truth, 1e-10)


def ruling_classes_out(loss):
    criterion = make_loss(loss, CLASSES, CPU)
    tensors, _ = head_batch(criterion, (9,), CLASSES, CPU)
    logits, allowed = torch.nn.functional.linear(*tensors.values()), torch.rand(9, CLASSES) < 0.5
    allowed[0] = torch.arange(CLASSES) >= CLASSES - 3  # all on the last rank
    best = criterion.predict(logits, allowed=allowed)
    top = LinearLoss(criterion).topk(**tensors, k=3, allowed=allowed)
    head, logits = LinearLoss(shard_classes(criterion, mesh()), chunk_rows=4), spread(logits, 1)
    tensors |= {name: spread(tensors[name], 0) for name in ("weight", "bias")}
    odd = dist.get_rank() == dist.get_world_size() - 1
    for call in (
        functools.partial(criterion.predict, logits),
        functools.partial(head.predict, **tensors),
    ):
        with raises(RuntimeError, "boolean tensor", TypeError):
            call(allowed=allowed.float() if odd else allowed)
        with raises(ValueError, "disagree about .*allowed"):
            call(allowed=None if odd else allowed)
        with raises(ValueError, "disagree about allowed"):
            call(allowed=allowed.roll(int(odd), 1))
        assert torch.equal(call(allowed=allowed), best)
    torch.testing.assert_close(head.topk(**tensors, k=3, allowed=allowed), top)


def paper_init(through_head):
    criterion = lf.LegendreTronLoss(CLASSES, init="paper", dtype=torch.float64)
    tensors, y = head_batch(criterion, (30,), CLASSES, CPU)
    truth = Unfused(copy.deepcopy(criterion))
    expected = head_results(truth, tensors, y)
    shard_classes(criterion, mesh())
    if through_head:
        tensors |= {name: spread(tensors[name], 0) for name in ("weight", "bias")}
        step = functools.partial(head_results, LinearLoss(criterion, chunk_rows=8), tensors)
    else:
        logits = spread(torch.nn.functional.linear(*tensors.values()), 1)
        step = functools.partial(evaluate, criterion, logits)
    step(torch.full_like(y, -100))  # a batch of padding leaves the start for the next
    ours = step(y)
    assert error(criterion.scalars.full_tensor(), truth.loss.scalars) < 1e-9
    assert all(error(whole(ours)[n], expected[n]) < 1e-8 for n in ("loss", "rows", "scalars"))


def parameters_come_from_the_first_rank():
    first = lf.LegendreTronLoss(CLASSES, squash="canonical")
    for on_meta in (False, True):
        torch.manual_seed(dist.get_rank())
        with torch.device("meta" if on_meta else "cpu"):
            criterion = shard_classes(lf.LegendreTronLoss(CLASSES, squash="canonical"), mesh())
        if on_meta:
            criterion.to_empty(device="cpu").reset_parameters()
        ours = whole(dict(copy.deepcopy(criterion).named_parameters()))
        assert_close(ours, dict(first.named_parameters()), 0)


class Traffic(TorchDispatchMode):
    """Counts the bytes of every tensor that goes into a collective."""

    bytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # so that the collectives inside it come here
        if "c10d" in func.namespace:
            self.bytes += sum(t.nbytes for t in tree_leaves(args) if isinstance(t, torch.Tensor))
        return func(*args, **(kwargs or {}))


def step_bytes(loss, rows, classes, width=None):
    criterion = shard_classes(make_loss(loss, classes, CPU, torch.float32), mesh())
    tensors, y = head_batch(criterion, (rows,), classes, CPU, torch.float32, width or 4)
    features, weight = tensors["features"].requires_grad_(), tensors["weight"]
    logits = spread(features.detach() @ weight.T, 1).requires_grad_()
    weight = spread(weight, 0).requires_grad_()
    with Traffic() as traffic:
        value = LinearLoss(criterion)(features, weight, y) if width else criterion(logits, y)
        value.backward()
    return traffic.bytes


def traffic_does_not_grow_with_the_classes(loss, floats_a_row):
    base = step_bytes(loss, 64, 60)
    assert step_bytes(loss, 64, 6000) == base
    assert 0 < (step_bytes(loss, 128, 60) - base) / 64 <= 4 * floats_a_row * dist.get_world_size()
    assert step_bytes(loss, 64, 6000, width=32) == base + 64 * 32 * 4
    with Traffic() as gathering:
        spread(torch.ones(64, 6000), 1).full_tensor()
    assert gathering.bytes > base


def raises(kind, message, odd_one=None):
    """On the last rank `odd_one`, if given, is the kind; the others name that rank."""
    if odd_one is None:
        return pytest.raises(kind, match=message)
    last = dist.get_world_size() - 1
    if dist.get_rank() == last:
        return pytest.raises(odd_one, match=message)
    return pytest.raises(kind, match=f"rank {last} .*{message}")


def disagreements_raise_on_every_rank():
    world = dist.get_world_size()
    odd = dist.get_rank() == world - 1
    x, y = torch.randn(4, 10), torch.arange(4)
    for loss in (lf.LegendreTronLoss, lf.CanonicalLinkLoss):
        with raises(ValueError, rf"disagree about .*num_classes: \[.*{10 * world + 1}\]"):
            shard_classes(loss(10 * world + odd))
    with raises(ValueError, rf"hold \[10, .*call for {10 * world + 1}"):
        shard_classes(lf.LegendreTronLoss(10 * world + 1), local_logits=10)
    with raises(ValueError, rf"hold \[.*9\] logits.*call for {10 * world}"):
        shard_classes(lf.CanonicalLinkLoss(10 * world))(x[:, odd:], y)
    with raises(RuntimeError, "input has 9 logits, but the net takes 10", ValueError):
        shard_classes(lf.LegendreTronLoss(10 * world))(x[:, odd:], y)

    criterion = shard_classes(lf.CrossEntropyLoss())
    head, weight = LinearLoss(criterion), torch.randn(5, 10)
    with raises(ValueError, "the number of logits over all ranks"):
        size = {"shape": (4, 10 * world + odd), "stride": (10 * world + odd, 1)}
        criterion(DTensor.from_local(x, mesh(), [Shard(1)], **size), y)
    with raises(ValueError, r"the number of rows: \[4, .*3\]"):
        criterion(x[odd:], y[odd:])
    with raises(ValueError, "the labels, which must be the same"):
        criterion(x, y.roll(int(odd)))
    with raises(ValueError, "which tensors need gradients"):
        head(x.clone().requires_grad_(odd), weight, y)
    with raises(ValueError, "the call"):
        criterion.predict(x) if odd else criterion(x, y)
    with raises(RuntimeError, "target must be a tensor, got NoneType", TypeError):
        head(x, weight, None if odd else y)
    with raises(RuntimeError, "holds no classes", ValueError):
        criterion(x[:, : 0 if odd else 10], y)
    with raises(RuntimeError, "holds no classes", ValueError):
        head(x, weight[: 0 if odd else 5], y)
    with raises(IndexError, str(10 * world)):
        criterion(x, y.clone().fill_(10 * world))
    # None of this has left the ranks out of step.
    assert error(criterion(x, y), torch.nn.functional.cross_entropy(x.repeat(1, world), y)) < 1e-6


def misuse_is_explained():
    x, y = torch.randn(6, CLASSES), torch.arange(6)
    for criterion in (lf.CrossEntropyLoss(), lf.LegendreTronLoss(CLASSES, init="paper")):
        with raises(TypeError, "shard_classes"):
            criterion(spread(x, 1), y)
        with raises(TypeError, "shard_classes"):
            LinearLoss(criterion)(x.T @ x, spread(x.T @ x, 0), torch.arange(CLASSES))
    with raises(TypeError, "must be a CrossEntropyLoss, .*got .*EntmaxLoss"):
        shard_classes(lf.EntmaxLoss())
    with raises(TypeError, "across must be a DeviceMesh"):
        shard_classes(lf.CrossEntropyLoss(), 2)
    with raises(ValueError, "local_logits=3 goes with a process group"):
        shard_classes(lf.CrossEntropyLoss(), mesh(), local_logits=3)
    with raises(ValueError, "backend 'reference' takes no shards"):
        shard_classes(lf.CrossEntropyLoss(backend="reference"))(x, y)
    criterion = shard_classes(lf.LegendreTronLoss(CLASSES), mesh())
    with raises(ValueError, "sharded already"):
        shard_classes(criterion, mesh())
    with raises(ValueError, r"class dimension, Shard\(1\); got Shard\(dim=0\)"):
        criterion(spread(x, 0), y)
    with raises(NotImplementedError, "LinearLoss.topk"):
        criterion.log_prob(spread(x, 1))
    with raises(NotImplementedError, "no double backward"):
        logits = spread(x, 1).requires_grad_()
        torch.autograd.grad(criterion(logits, y), logits, create_graph=True)
