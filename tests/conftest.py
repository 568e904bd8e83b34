import signal

import pytest


@pytest.fixture(autouse=True, scope="session")
def default_sigint_handler():
    """A shell starts its background jobs with Ctrl-C ignored, and several tests send it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def graph_device(monkeypatch):
    """The name of a device on which graphs are captured: a GPU if there is one, and otherwise the CPU."""
    import torch  # Many tests need no torch, whose import takes seconds.

    from tests.simulated_graphs import simulate_graphs

    if torch.cuda.is_available():
        return "cuda"
    simulate_graphs(monkeypatch)
    return "cpu"
