"""Store what a release lets its users store.

    python tests/compatibility/write_fixtures.py FOLDER [PART ...]

Run it once for each release, with that release installed, into tests/fixtures/VERSION. Write the
parts "exported" and "programs" under the oldest torch that is supported: a newer one reads its
files, but not the reverse. The tests import the ways of calling things from here.
"""

import functools
import pickle
import sys
from pathlib import Path

import numpy as np
import torch

import legendretron_fast as lf

CLASSES = 5


def fresh_modules():
    """Every public module, by a name whose first word says what it is called with."""
    weight = torch.linspace(0.5, 1.5, CLASSES)
    options = {"weight": weight, "ignore_index": 3, "reduction": "sum", "softcap": 9.0}
    small = {"blocks": 1, "depth": 2}
    # No entropy, but a function of torch's, so that the pickle names nothing of this file.
    norm = functools.partial(torch.norm, dim=-1)
    return {
        "rows cross-entropy": lf.CrossEntropyLoss(label_smoothing=0.1, z_loss=0.01, **options),
        "rows net": lf.LegendreTronLoss(CLASSES),
        "rows net with options": lf.LegendreTronLoss(CLASSES, learn_scale=True, **small, **options),
        "rows net canonical": lf.LegendreTronLoss(CLASSES, squash="canonical", terms=4, **small),
        "rows paper started": lf.LegendreTronLoss(CLASSES + 1, squash="softmax+", init="paper"),
        "rows paper pending": lf.LegendreTronLoss(CLASSES, init="paper"),
        "rows canonical": lf.CanonicalLinkLoss(CLASSES, objective="fenchel_young"),
        "rows entmax": lf.EntmaxLoss(1.25),
        "rows sparsemax": lf.SparsemaxLoss(),
        "rows weston-watkins": lf.WestonWatkinsLoss(**options),
        "rows crammer-singer": lf.CrammerSingerLoss(),
        "rows lee-lin-wahba": lf.LeeLinWahbaLoss(),
        "rows fenchel-young": lf.reference.FenchelYoungLoss(torch.nn.Softmax(-1), norm),
        "head net": lf.LinearLoss(lf.LegendreTronLoss(CLASSES, **small), chunk_rows=4),
        "labels gev": lf.GEVLoss(0.25, pos_weight=weight),
        "scores auc margin": lf.AUCMarginLoss(0.8, positive_rate=0.4),
        "scores pairwise": lf.PairwiseAUCLoss(0.5, surrogate="cubed_hinge"),
        "pairs comparison": lf.ComparisonLoss(0.7),
    }


def arguments(name):
    x = 3 * torch.arange(8.0 * CLASSES).mul(1.7).sin().view(8, CLASSES)
    y = torch.tensor([0, 1, 2, 3, 4, 0, 2, 1])
    return {
        "rows": (x, y),
        "head": (x, x[:CLASSES].T / 3, y, x[-1] / 3),
        "labels": (x, (x.flip(0) > 0).float()),
        "scores": (x[:, 0].sigmoid(), y % 2),
        "pairs": (x[:, 0], x[:, 1], y % 3 - 1),
    }[name.split()[0]]


def results(name, module):
    """A training step's loss and gradients, and then the predictions."""
    first, *rest = arguments(name)
    leaves = {"input": first.clone().requires_grad_(), **dict(module.named_parameters())}
    loss = module(leaves["input"], *rest)
    grads = torch.autograd.grad(loss, list(leaves.values()))
    found = {"loss": loss, **{f"d_{k}": g.flatten() for k, g in zip(leaves, grads, strict=True)}}
    if name.startswith(("rows", "labels")):
        maps = [m for m in ("prob", "predict") if hasattr(module, m)]
        found |= {m: getattr(module, m)(first) for m in maps}
    return {key: value.detach().clone() for key, value in found.items()}


def pesg_step(optimiser, criterion, bias):
    scores, labels = arguments("scores")
    optimiser.zero_grad()
    criterion(scores * bias, labels).backward()
    optimiser.step()
    return torch.cat([p.detach().flatten() for p in (bias, *criterion.parameters())])


def write_modules(folder):
    modules = fresh_modules()
    name = "rows paper started"
    modules[name](*arguments(name))
    with torch.no_grad():
        for module in modules.values():
            for parameter in module.parameters():
                parameter += 0.2 * torch.rand_like(parameter)
    torch.save(modules, folder / "modules.pt")
    torch.save({name: m.state_dict() for name, m in modules.items()}, folder / "state_dicts.pt")
    expected = {name: results(name, module) for name, module in modules.items()}

    criterion, bias = lf.AUCMarginLoss(), torch.nn.Parameter(torch.ones(8))
    optimiser = lf.margin.PESG([bias], criterion, 0.5, gamma=0.3)
    for _ in range(3):
        pesg_step(optimiser, criterion, bias)
    torch.save((optimiser, criterion, bias), folder / "pesg.pt")
    states = optimiser.state_dict(), criterion.state_dict(), bias.detach()
    torch.save(states, folder / "pesg_state_dicts.pt")
    expected["pesg"] = pesg_step(optimiser, criterion, bias)
    torch.save(expected, folder / "results.pt")


def write_estimators(folder):
    X = np.random.default_rng(0).normal(size=(30, 3))
    y = np.array(["a", "b", "c"])[X.argmax(1)]
    classifier = lf.estimators.LegendreTronClassifier(epochs=3, random_state=0).fit(X, y)
    svc = lf.estimators.WestonWatkinsSVC(random_state=0).fit(X, y)
    classifier.save(folder / "classifier.npz")
    stored = {"X": X, "classifier": classifier, "svc": svc}
    stored |= {"proba": classifier.predict_proba(X), "scores": svc.decision_function(X)}
    (folder / "estimators.pickle").write_bytes(pickle.dumps(stored))


def answers(classifier, X):
    methods = "predict", "decision_function", "predict_proba"
    return {m: getattr(classifier, m)(X) for m in methods if hasattr(classifier, m)}


def write_distant_rows(folder):
    """Classifiers, and their answers for rows whose logits go far below −9,000."""
    X = np.random.default_rng(0).normal(size=(30, 3))
    distant, stored = X[:6] * np.logspace(0, 7, 6)[:, None], {}
    for name, settings in {
        "legendretron": {},
        "legendretron paper": {"recipe": "paper"},
        "legendretron_canonical": {"loss_options": {"softcap": 2.0}},
        "canonical": {"loss_options": {"softcap": 2.0}},
        "cross_entropy": {"loss_options": {"softcap": 2.0}},
        "entmax": {"loss_options": {"softcap": 0.5}},
        "lee_lin_wahba": {"loss_options": {"softcap": 2.0}},
    }.items():
        settings |= {"epochs": 20, "learning_rate": 0.2, "random_state": 0}
        classifier = lf.estimators.LegendreTronClassifier(name.split()[0], **settings)
        stored[name] = classifier.fit(X, X.argmax(1)), distant, answers(classifier, distant)
    (folder / "distant_rows.pickle").write_bytes(pickle.dumps(stored))


def write_exported(folder):
    criterion = lf.LegendreTronLoss(CLASSES, blocks=1, squash="canonical", backend="cpu")
    program = torch.export.export(criterion, arguments("rows"))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds this machine's paths
    torch.export.save(program, folder / "exported.pt2")
    torch.save(results("rows", program.module()), folder / "exported_results.pt")


class Method(torch.nn.Module):
    """A module whose forward is `method(owner, *arguments)`, so that it can be exported."""

    def __init__(self, owner, method):
        super().__init__()
        self.owner, self.method = owner, method

    def forward(self, *arguments):
        return self.method(self.owner, *arguments)


# The other ops that an exported program can name, and what each program is called with.
PROGRAMS = {
    "net": "rows",
    "squash": "rows",
    "gev": "labels",
    "noisy": "rows",
    "linear net": "head",
    "linear noisy": "head",
    "linear_topk": "head",
    "linear_topk_allowed": "head",
}


def taught_noisy_loss(**options):
    criterion, (x, y) = lf.NoisyLabelLoss(CLASSES, backend="cpu", **options), arguments("rows")
    for shift in range(40):
        criterion((3 * x).requires_grad_(), y.roll(shift % 2)).sum().backward()
    return criterion.eval()


def program_results(name, module):
    first, *rest = arguments(PROGRAMS[name])
    result = module(first.requires_grad_(), *rest)
    if isinstance(result, tuple):
        return {"values": result[0], "indices": result[1]}
    upstream = torch.arange(1.0, result.numel() + 1).view(result.shape)
    return {"result": result.detach(), "d_input": torch.autograd.grad(result, first, upstream)[0]}


def write_programs(folder):
    net = lf.LegendreTronLoss(CLASSES, blocks=1, depth=2, init="paper", backend="cpu")
    net(*arguments("rows"))
    head, odd = lf.LinearLoss(net, chunk_rows=4), lambda: torch.arange(CLASSES) % 2 == 0
    modules = {
        "net": Method(net, lambda loss, x, y: loss.net(x)),
        "squash": Method(lf.EntmaxLoss(backend="cpu"), lambda loss, x, y: loss.prob(x)),
        "gev": lf.GEVLoss(0.25, backend="cpu"),
        "noisy": taught_noisy_loss(),
        "linear net": head,
        "linear noisy": lf.LinearLoss(taught_noisy_loss(reduction="none")),
        "linear_topk": Method(head, lambda head, x, w, y, b: tuple(head.topk(x, w, 2, b))),
        "linear_topk_allowed": Method(
            head, lambda head, x, w, y, b: tuple(head.topk(x, w, 2, b, allowed=odd()))
        ),
    }
    expected = {}
    (folder / "programs").mkdir(exist_ok=True)
    for name, module in modules.items():
        first, *rest = arguments(PROGRAMS[name])
        program = torch.export.export(module, (first.requires_grad_(), *rest))
        for graph in program.graph_module.modules():
            for node in graph.graph.nodes:
                node.meta.pop("stack_trace", None)
        torch.export.save(program, folder / "programs" / f"{name.replace(' ', '_')}.pt2")
        expected[name] = program_results(name, program.module())
    torch.save(expected, folder / "programs" / "results.pt")


def write_noisy_head(folder):
    """A pickle of the noisy-label loss inside a head, and of its reports."""
    head = lf.LinearLoss(taught_noisy_loss(), chunk_rows=4)
    stored = {"head": head, "confusions": head.loss.confusions(), "table": head.loss.table()}
    torch.save(stored, folder / "noisy_head.pt")


PARTS = {
    "modules": write_modules,
    "estimators": write_estimators,
    "distant": write_distant_rows,
    "exported": write_exported,
    "programs": write_programs,
    "noisy head": write_noisy_head,
}

if __name__ == "__main__":
    destination = Path(sys.argv[1])
    destination.mkdir(exist_ok=True)
    for part in sys.argv[2:] or PARTS:
        torch.manual_seed(0)
        PARTS[part](destination)
