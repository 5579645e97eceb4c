"""What each of two ranks checks of a patched transformers model."""

import types

import accelerate
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from accelerate.utils import fsdp2_load_full_state_dict
from packaging.version import Version
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import legendretron_fast as lf
from support import tiny_models as tiny

# The model, and the groups of its modules that are sharded apart from it.
LAYOUTS = {
    "tied, in the root": ("gemma2", lambda m: [m.model.layers[0]]),
    "tied, as accelerate does": (
        "gemma2",
        lambda m: [m.model.layers[0], [m.model.norm, m.model.embed_tokens, m.lm_head]],
    ),
    "head and loss apart": ("phi", lambda m: [m.model.layers[0], m.lm_head, m.legendretron]),
}
FULL = StateDictOptions(full_state_dict=True)


def patched(name):
    return tiny.pair(name, tiny.learned())[1]


def sharded(layout, model=None):
    name, groups = LAYOUTS[layout]
    model, mesh = model or patched(name), init_device_mesh("cpu", (2,))
    for group in *groups(model), model:
        fully_shard(group, mesh=mesh)
    return model


def trained(model, name, parts):
    """Two steps on this rank's part of one batch."""
    inputs = tiny.batch(name, rows=4)
    count = (inputs["labels"][:, 1:] != -100).sum() / parts
    inputs = {key: value.chunk(parts)[dist.get_rank() % parts] for key, value in inputs.items()}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    for _ in range(2):
        assert tiny.step(model, inputs | {"num_items_in_batch": count})[0].logits is None
        optimizer.step()
    return model


def ddp():
    model = trained(DistributedDataParallel(patched("gemma2")), "gemma2", 2).module
    assert_close(model.state_dict(), trained(patched("gemma2"), "gemma2", 1).state_dict())


def fsdp2(layout):
    name = LAYOUTS[layout][0]
    model, alone = trained(sharded(layout), name, 2), trained(patched(name), name, 1)
    assert not model.legendretron.warned
    assert_close(get_model_state_dict(model, options=FULL), alone.state_dict())
    with torch.no_grad():
        assert_close(*(m.eval()(**tiny.batch(name)).logits for m in (model, alone)))
    with pytest.raises(ValueError, match="before fully_shard"):
        lf.huggingface.patch(model, lf.CrossEntropyLoss())


def fsdp2_in_bfloat16():
    model, mesh, seen = patched("gemma2"), init_device_mesh("cpu", (2,)), []
    fully_shard(model.legendretron, mesh=mesh)
    fully_shard(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    model.legendretron.register_forward_pre_hook(lambda m, _: seen.append(m.loss.link.dtype))
    link = trained(model, "gemma2", 2).legendretron.loss.link.full_tensor()
    assert seen == [torch.float32] * 2
    start, expected = tiny.learned().link, trained(patched("gemma2"), "gemma2", 1).legendretron
    assert (link - expected.loss.link).norm() < 0.1 * (start - expected.loss.link).norm()


def fsdp2_on_a_bfloat16_model(apart):
    loss, mesh = lf.CanonicalLinkLoss(tiny.VOCABULARY), init_device_mesh("cpu", (2,))
    start = loss.link.detach().clone()
    model = lf.huggingface.patch(tiny.build("llama").bfloat16(), loss)
    if apart:
        fully_shard(model.legendretron, mesh=mesh)
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.Adam(model.legendretron.parameters(), 0.003)
    for _ in range(10):  # each of which bfloat16 would round away from an entry above 1
        tiny.step(model, tiny.batch("llama"))
        optimizer.step()
    assert loss.link.dtype is (torch.float32 if apart else torch.bfloat16)
    assert ((loss.link.full_tensor() - start).abs() > 0.015).all()


def fsdp2_state(folder):
    layout = "tied, in the root"
    model = trained(sharded(layout), "gemma2", 2)
    full = get_model_state_dict(model, options=FULL)
    assert {"legendretron._extra_state", "legendretron.loss._extra_state"} <= full.keys()
    first = dist.get_rank() == 0

    def from_every_rank(other):
        set_model_state_dict(other, dict(full), options=FULL)

    def from_the_first_rank(other):
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        set_model_state_dict(other, dict(full) if first else {}, options=options)

    def through_accelerate(other):
        accelerator = types.SimpleNamespace(is_main_process=first, device="cpu")
        fsdp2_load_full_state_dict(accelerator, other, dict(full) if first else {})

    def from_shards(other):
        dcp.save(get_model_state_dict(model), checkpoint_id=folder / "shards")
        state = get_model_state_dict(other)
        dcp.load(state, checkpoint_id=folder / "shards")
        set_model_state_dict(other, state)

    loads = [from_every_rank, from_the_first_rank, from_shards]
    if Version(accelerate.__version__) >= Version("1.16"):  # earlier ones load only DTensors
        loads.append(through_accelerate)
    for load in loads:
        # A start that is still to come is undone only by the loss's `_extra_state`.
        loss = lf.LegendreTronLoss(
            tiny.VOCABULARY, squash="canonical", init="paper", learn_scale=False
        )
        other = sharded(layout, tiny.pair("gemma2", loss)[1])
        load(other)
        found = get_model_state_dict(other, options=FULL)
        found["legendretron._extra_state"] = full["legendretron._extra_state"]  # `init` differs
        assert_close(found, full, rtol=0, atol=0, msg=lambda text, load=load: f"{load}: {text}")

    model.save_pretrained(folder / "whole", is_main_process=first, state_dict=dict(full))
    dist.barrier()
    loaded = type(tiny.build("gemma2")).from_pretrained(folder / "whole")
    assert_close(lf.huggingface.restore(loaded, folder / "whole").state_dict(), full)
