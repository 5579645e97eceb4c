"""A canonical link that is carried to another class count."""

import pytest
import torch
from torch.testing import assert_close

import legendretron_fast as lf

from_link = lf.CanonicalLinkLoss.from_link


def trained(kind=lf.CanonicalLinkLoss, **options):
    source = kind(1000, terms=4, **options)
    with torch.no_grad():
        source.link.add_(0.3 * torch.randn_like(source.link))
    return source


def test_the_floor_keeps_its_share():
    source = trained()
    loss = from_link(source, 50)
    (w, s), (source_w, source_s) = loss.link_terms(), source.link_terms()
    assert_close((50 * w[:-1], s), (1000 * source_w[:-1], source_s))
    shares = [each.floor_share(8 * torch.eye(1, each.num_classes)) for each in (loss, source)]
    assert_close(*shares, rtol=0.1, atol=0)


@pytest.mark.parametrize("freeze", [False, True])
def test_it_learns_unless_frozen_and_leaves_the_source_alone(freeze):
    source = trained()
    start, loss = source.link.detach().clone(), from_link(source, 7, freeze=freeze)
    x, y = torch.randn(9, 7, requires_grad=True), torch.arange(9) % 7
    expected = lf.functional.canonical_link_loss(x, y, *(t.detach() for t in loss.link_terms()))
    loss(x, y).backward()
    torch.optim.SGD(loss.parameters(), lr=1).step()
    assert_close(x.grad, torch.autograd.grad(expected, x)[0])
    assert torch.equal(loss.link, start) == freeze
    assert torch.equal(source.link, start) and source.link.requires_grad


def test_the_settings():
    options = {"squash": "canonical", "objective": "fenchel_young", "dtype": torch.float64}
    source = trained(lf.LegendreTronLoss, **options)
    loss = from_link(source, 7, ignore_index=3)
    assert (loss.terms, loss.objective, loss.ignore_index) == (4, "fenchel_young", 3)
    assert_close(loss.link, source.link, rtol=0, atol=0)
    assert from_link(source, 7, dtype=torch.float32).link.dtype is torch.float32


def test_what_is_refused():
    with pytest.raises(TypeError, match="got CrossEntropyLoss"):
        from_link(lf.CrossEntropyLoss(), 7)
    with pytest.raises(ValueError, match="has no canonical link"):
        from_link(lf.LegendreTronLoss(5), 7)
    with pytest.raises(ValueError, match="has 4 terms, got terms=3"):
        from_link(trained(), 7, terms=3)
    with pytest.raises(ValueError, match="num_classes"):
        from_link(trained(), 1)
