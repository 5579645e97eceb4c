"""The fixtures that run one test on every backend, and the options that choose among them.

Triton's interpreter and its compiler cannot share a process. So without a GPU a plain run
interprets the kernels, and a run with `--emulate` has only the tests of the compiled ones.
"""

import os

import pytest
import torch

from support import Backend, available, emulation

_MEMBERS = {
    "backend": ["reference", "cpu", "triton"],
    "fused": ["cpu", "triton"],
    "triton_backend": ["triton"],
}


def pytest_addoption(parser):
    parser.addoption(
        "--emulate",
        nargs="+",
        type=int,
        default=[],
        metavar="ARCH",
        help="test only the compiled Triton kernels, on softgpu as these cards, such as 80 90",
    )
    parser.addoption(
        "--chosen", action="store_true", help="with --emulate: only the cases marked `chosen`"
    )


def pytest_configure(config):
    # Triton reads the variable when it is imported, which the package does on first use.
    if config.option.emulate:
        os.environ.pop("TRITON_INTERPRET", None)
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # softgpu takes the real driver's place
    elif config.option.chosen:
        raise pytest.UsageError("--chosen goes with --emulate, as in --emulate 80 90 --chosen")
    elif not torch.cuda.is_available():
        os.environ.setdefault("TRITON_INTERPRET", "1")
    if os.environ.get("TRITON_INTERPRET") == "1" and not available("triton"):
        from support import quick_interpreter

        quick_interpreter.install()


def pytest_generate_tests(metafunc):
    archs = metafunc.config.option.emulate
    for fixture in _MEMBERS.keys() & metafunc.fixturenames:
        members = [pytest.param(Backend("triton", "cpu", a), id=f"triton_sm{a}") for a in archs]
        members = members or [
            pytest.param(Backend(name, _device_of(name)), id=name) for name in _MEMBERS[fixture]
        ]
        metafunc.parametrize(fixture, members, indirect=True)


def _device_of(name):
    return "cuda" if name == "triton" and torch.cuda.is_available() else "cpu"


def _entered(backend):
    if reason := available(backend.name):
        pytest.skip(reason)
    with emulation.device(backend.arch):
        yield backend


@pytest.fixture
def backend(request):
    yield from _entered(request.param)


@pytest.fixture
def fused(request):
    """The backends that have kernels."""
    yield from _entered(request.param)


@pytest.fixture
def triton_backend(request):
    yield from _entered(request.param)


def _parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _arch(item):
    return next((b.arch for name, b in _parameters(item).items() if name in _MEMBERS), None)


def _is_chosen(item):
    """Whether a `chosen` mark has this case's architecture and parameters, of those it names."""
    return any(
        (not mark.args or _arch(item) in mark.args)
        and all(_parameters(item)[name] == value for name, value in mark.kwargs.items())
        for mark in item.iter_markers("chosen")
    )


def _is_wanted(item, option):
    if not option.emulate:
        return not item.get_closest_marker("emulated")
    emulated = _arch(item) or item.get_closest_marker("emulated")
    if not emulated or item.get_closest_marker("gpu"):
        return False
    return not option.chosen or _is_chosen(item)


def pytest_collection_modifyitems(config, items):
    wanted = {item: _is_wanted(item, config.option) for item in items}
    config.hook.pytest_deselected(items=[item for item in items if not wanted[item]])
    items[:] = filter(wanted.get, items)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    result = yield
    if gpu := emulation.active():
        item.user_properties.append(("binaries", [str(path) for path in gpu.binaries]))
        idle = bool(item.get_closest_marker("may_launch_nothing"))
        if objections := list(emulation.objections(gpu, idle)):
            pytest.fail("\n".join(objections), pytrace=False)
    return result


def pytest_terminal_summary(terminalreporter, config):
    if config.option.emulate:
        reports = [r for key in ("passed", "failed") for r in terminalreporter.stats.get(key, [])]
        lists = [dict(report.user_properties).get("binaries", []) for report in reports]
        terminalreporter.line(f"Our tests launched {len(set().union(*lists))} compiled kernels.")
