"""The fixtures that run one test on every backend, and the options that choose among them.

Triton's interpreter and its compiler cannot share a process. So without a GPU a plain run
interprets the kernels, and a run with `--emulate` has only the tests of the compiled ones.
"""

import os

import pytest
import torch

from support import Backend, available, emulation, pruning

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
        "--chosen",
        action="store_true",
        help="only the Triton cases that are marked `chosen`, and the tests that need a real GPU",
    )
    parser.addoption(
        "--unpruned", action="store_true", help="with --emulate: every case on every card"
    )


def pytest_configure(config):
    # Triton reads the variable when it is imported, which the package does on first use.
    if config.option.emulate:
        os.environ.pop("TRITON_INTERPRET", None)
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # softgpu takes the real driver's place
    elif not torch.cuda.is_available():
        os.environ.setdefault("TRITON_INTERPRET", "1")
    if os.environ.get("TRITON_INTERPRET") == "1" and not available("triton"):
        from support import quick_interpreter

        quick_interpreter.install()


def pytest_ignore_collect(collection_path, config):
    if collection_path.name == "test_softgpu.py" and (
        available("triton") or not config.option.emulate
    ):
        return True
    # The other files take long to import, and some need packages that a GPU machine may lack.
    if config.option.chosen and collection_path.match("test_*.py"):
        text = collection_path.read_text("utf-8")
        return None if "mark.chosen" in text or "mark.gpu" in text else True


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


def _triton_backend(item):
    members = (value for name, value in _parameters(item).items() if name in _MEMBERS)
    return next((member for member in members if member.name == "triton"), None)


def _is_chosen(item):
    """Whether a `chosen` mark has this case's architecture and parameters, of those it names."""
    arch = getattr(_triton_backend(item), "arch", None)
    return any(
        (not (mark.args and arch) or arch in mark.args)
        and all(_parameters(item)[name] == value for name, value in mark.kwargs.items())
        for mark in item.iter_markers("chosen")
    )


def _is_wanted(item, option):
    emulated = item.get_closest_marker("emulated")
    if item.get_closest_marker("gpu"):
        return not option.emulate
    if not (option.emulate or option.chosen):
        return not emulated
    runs_kernels = option.emulate if emulated else _triton_backend(item)
    return runs_kernels and (not option.chosen or _is_chosen(item))


def _deselect(config, items, unwanted):
    config.hook.pytest_deselected(items=list(unwanted))
    items[:] = [item for item in items if item not in unwanted]


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    option = config.option
    for item in filter(_triton_backend, items):
        item.add_marker("triton")
    _deselect(config, items, {item for item in items if not _is_wanted(item, option)})
    result = yield  # -k and -m, which so see the mark, and leave the pruning what they select
    if option.emulate and not (option.chosen or option.unpruned):
        shared = list(filter(_triton_backend, items))
        _deselect(config, items, set(shared) - pruning.kept(shared, _is_chosen))
    return result


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("emulated") and (reason := available("triton")):
        pytest.skip(reason)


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
