"""Two real gloo processes run every scenario once; the tests read what each client saw."""

import copy
import datetime
import os
import socket

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from legendretron_fast.margin import CODASCA, PESG, AUCMarginLoss, CODAPlus

pytestmark = pytest.mark.slow

INPUTS = torch.tensor([[0.9, 0.4], [0.2, -0.5]], dtype=torch.float64)  # a client's two classes
LABELS = torch.tensor([1, 0])


class Client:
    """The model s = w·x, from (w, a, b, alpha) = (1, 0, 0, 0) on the first client."""

    def __init__(self, method, x, start=1.0, rate=0.5, extra=(), **options):
        self.x, self.w = x, torch.tensor(start, dtype=torch.float64, requires_grad=True)
        self.criterion = AUCMarginLoss(positive_rate=rate, dtype=torch.float64)
        self.optimizer = method([self.w, *extra], self.criterion, **{"gamma": 0.5, **options})

    def steps(self, count):
        for _ in range(count):
            self.optimizer.zero_grad()
            self.criterion(self.w * self.x, LABELS.repeat(len(self.x) // 2)).backward()
            self.optimizer.step()
        return [p.item() for p in (self.w, *self.criterion.parameters())]

    def two_stages(self):
        self.steps(3)
        self.optimizer.next_stage()
        return self.steps(4)


def refusal(*arguments, **options):
    with pytest.raises(ValueError) as caught:
        Client(*arguments, **options)
    return str(caught.value)


def step_from_format_version_1(rank):
    """The last step of a round, with no gradient, so that only the stored corrections act."""
    one, zero, correction = torch.tensor([1.0, 0.0, 0.5 * rank])
    state = {
        0: {"step": 1, "reference": one, "average": one},
        3: {"round_steps": 1},
    }
    state[0].update(round_start=one, round_gradient=zero, correction=correction)
    settings = {"lr": 0.1, "gamma": 0.5, "weight_decay": 0.0}
    groups = [{**settings, "dual": ids == [3], "params": ids} for ids in ([0], [1, 2], [3])]
    client = Client(CODASCA, INPUTS[rank], local_steps=2)
    client.optimizer.load_state_dict({"state": state, "param_groups": groups, "version": 1})
    client.optimizer.step()
    return client.steps(0)


def scenarios(method, rank):
    x = INPUTS[rank]
    seen = {
        "two rounds": Client(method, x, start=1.0 + 5 * rank, local_steps=2).steps(4),
        "400 rounds": Client(method, x, local_steps=8, gamma=0.0).steps(3200),
        "one local step": Client(method, x, local_steps=1, weight_decay=0.1).two_stages(),
        "no rate": refusal(method, x, rate=[0.5, None][rank], local_steps=2),
        "own rates": refusal(method, x, rate=[0.5, 0.25][rank], local_steps=2),
        "own steps": refusal(method, x, local_steps=2 + rank),
    }

    client = Client(method, x, local_steps=4)
    seen["mid-round"] = client.steps(6)
    resumed, copied = Client(method, x, local_steps=4), copy.deepcopy(client)
    resumed.w.data.copy_(client.w)
    resumed.criterion.load_state_dict(client.criterion.state_dict())
    resumed.optimizer.load_state_dict(copy.deepcopy(client.optimizer.state_dict()))
    seen["resumed"] = [each.two_stages() for each in (resumed, copy.deepcopy(client), client)]
    copied.optimizer.end_round()
    seen["ended"] = copied.steps(0)

    rare = torch.zeros(2, 3, requires_grad=True)  # float32, and used by one client only
    client = Client(method, x, extra=[rare], local_steps=1)
    rare.grad = torch.ones(2, 3) if rank else None
    client.optimizer.step()
    seen["rare"] = rare.flatten().tolist()

    alone = [dist.new_group([r]) for r in range(2)][rank]
    seen["alone"] = Client(method, x, local_steps=2, process_group=alone).steps(4)
    if method is CODASCA:
        seen["global rate"] = [
            Client(method, x, local_steps=2, global_lr=g).steps(2) for g in (1, 3)
        ]
        seen["version 1"] = step_from_format_version_1(rank)
    return seen


def work(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = next(n for _, n in socket.if_nameindex() if n[:2] == "lo")
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo",
        init_method=(folder / "store").as_uri(),
        rank=rank,
        world_size=2,
        timeout=datetime.timedelta(minutes=10),
    )
    seen = {method.__name__: scenarios(method, rank) for method in (CODAPlus, CODASCA)}
    torch.save(seen, folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def clients(tmp_path_factory):
    folder = tmp_path_factory.mktemp("federated")
    mp.spawn(work, (folder,), nprocs=2)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.fixture(params=["CODAPlus", "CODASCA"])
def seen(request, clients):
    return [client[request.param] for client in clients]


def test_check_values(clients):
    expected = {
        "CODAPlus": [0.897828026548, 0.089665204117, -0.008854911570, 0.079013924937],
        "CODASCA": [0.896832795673, 0.089938020367, -0.008504147820, 0.079091872438],
    }
    for client in clients:
        for method, values in expected.items():
            assert client[method]["two rounds"] == pytest.approx(values, abs=1e-12)


def test_codasca_reaches_the_pooled_optimum_where_coda_plus_stalls(clients):
    for client in clients:
        assert client["CODASCA"]["400 rounds"][0] == pytest.approx(120 / 137, abs=1e-10)
        assert client["CODAPlus"]["400 rounds"][0] == pytest.approx(0.9532812423, abs=1e-10)


def test_one_local_step_is_pesg_on_the_pooled_data(seen):
    pooled = Client(PESG, INPUTS.flatten(), weight_decay=0.1).two_stages()
    for client in seen:
        assert client["one local step"] == pytest.approx(pooled, abs=1e-14)


def test_a_group_of_one_is_pesg_on_its_own_data(seen):
    for x, client in zip(INPUTS, seen, strict=True):
        assert client["alone"] == pytest.approx(Client(PESG, x).steps(4), abs=1e-14)


def test_ending_a_round_early_averages_the_clients(seen):
    apart = torch.tensor([client["mid-round"] for client in seen], dtype=torch.float64)
    assert (apart[0] != apart[1]).all()
    assert seen[0]["ended"] == seen[1]["ended"] == pytest.approx(apart.mean(0).tolist())


def test_a_checkpoint_or_a_copy_resumes_mid_round(seen):
    for resumed, copied, uninterrupted in (client["resumed"] for client in seen):
        assert resumed == copied == uninterrupted


def test_a_parameter_that_one_client_leaves_unused(seen):
    assert seen[0]["rare"] == seen[1]["rare"] == pytest.approx([-0.05] * 6)


def test_the_global_rate_scales_a_rounds_move(clients):
    plain, tripled = torch.tensor(clients[0]["CODASCA"]["global rate"]) - torch.eye(4)[0]
    torch.testing.assert_close(tripled, 3 * plain)


def test_every_client_refuses_settings_that_differ(seen):
    for client in seen:
        assert "positive_rate must be the share of positives over all" in client["no rate"]
        assert "positive_rate must be the same on every client" in client["own rates"]
        assert (
            "local_steps must be the same on every client, got from 2 to 3" in client["own steps"]
        )


def test_loads_format_version_1(clients):
    for client in clients:
        assert client["CODASCA"]["version 1"] == pytest.approx([1 - 0.1 * 0.25, 0, 0, 0])


def test_bad_arguments_are_named():
    with pytest.raises(RuntimeError, match="init_process_group"):
        Client(CODAPlus, INPUTS[0], local_steps=2)
    assert "local_steps" in refusal(CODAPlus, INPUTS[0], local_steps=0)
    assert "global_lr" in refusal(CODASCA, INPUTS[0], local_steps=1, global_lr=0)
